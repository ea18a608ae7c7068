"""How a fit's labels reach ``labels_``."""

from __future__ import annotations

import numpy as np

from daskkm.engine import BaseEngine, current_client
from daskkm.fitting.prediction import check_for, pricing_of
from daskkm.inputs.opened import Dataset
from daskkm.kernels.cuda import device_empty
from daskkm.outputs.model import Model
from daskkm.passes.final import FillLabels
from daskkm.passes.labelling import Labelling, Labels, Observer, keep_labels
from daskkm.protocols import Array

LABELS = [(np.dtype(np.int32), ())]


class KeptLabels:
    """Takes them from the labelling pass if the rows are in memory, and otherwise maps them again."""

    def __init__(self, engine: BaseEngine, dataset: Dataset) -> None:
        self._engine, self._dataset = engine, dataset
        self._filled: Array = None
        self.observer: Observer | None = None
        if dataset.in_memory and current_client() is None:
            self._filled = (device_empty if dataset.on_device else np.empty)((engine.shape[0],), np.int32)
            self.observer = FillLabels(self._filled)
        elif dataset.in_memory and not dataset.on_device:
            self.observer = keep_labels

    def collect(self, model: Model, labelling: Labelling) -> Array:
        if self.observer is None:
            row_map = Labels(
                check_for(model, self._dataset),
                model.centers,
                checked=True,
                pricing=pricing_of(model, with_moves=True),
            )
            (labels,) = self._engine.map(row_map, LABELS)
        else:
            labels = np.concatenate(labelling.observed) if self._filled is None else self._filled
        return self._dataset.shape_output(labels, "labels")
