"""The estimator's calls on worker processes, and its passes on the CUDA back end."""

import copy

import numpy as np
import pandas as pd
import pytest

from daskkm import KMeans, open_data, start_cluster
from daskkm.fitting import label, open_engine_for
from daskkm.fitting.incremental import add_rows
from daskkm.fitting.prediction import check_for
from daskkm.outputs.model import bare_model
from daskkm.passes.labelling import NearestCenters
from tests import oracle
from tests.algorithms.helpers import blobs
from tests.kernels.conftest import BACKENDS, marked

ROWS = blobs(600, 5, 6, dtype=np.float32)


@pytest.mark.slow
def test_workers_give_what_this_process_gives(tmp_path):
    rows = blobs(300_000, 4, 6)
    frame = pd.DataFrame(rows).add_prefix("f").assign(id=np.arange(len(rows)).astype(str), text="kept")
    for part in range(3):
        frame[part::3].to_parquet(tmp_path / f"{part}.parquet", index=False, row_group_size=25_000)
    data = open_data(tmp_path, columns=["f0", "f1", "f2", "f3"], keep="text")
    fitted = KMeans(7, random_state=0).fit(frame.iloc[:999, :4])

    def results():
        model = copy.deepcopy(fitted).partial_fit(data).partial_fit(frame.iloc[:, :4])
        in_memory = model.nearest_centers(frame.iloc[:, :4].astype(np.float32), 3)[1]
        return model.summary(), model.predict_frame(data).compute(), pd.DataFrame(in_memory)

    here = results()
    with start_cluster({"kind": "local", "workers": 2, "threads": 1, "memory_limit": "2GB"}):
        there = results()
    for ours, theirs in zip(here, there, strict=True):
        pd.testing.assert_frame_equal(ours, theirs, check_exact=True)
    expected = oracle.assign(rows, here[0].iloc[:, 3:])[0]
    np.testing.assert_array_equal(there[1].label, expected[there[1].id.astype(int)])


@pytest.mark.parametrize("name", [marked(name) for name in BACKENDS])
def test_each_back_end_ranks_and_adds_rows(name):
    weights = np.arange(len(ROWS)) % 3
    dataset, model, written = open_data(ROWS, weights=weights), bare_model(ROWS[:6]), []
    with open_engine_for(dataset, model, _backend_factory=BACKENDS[name]) as engine:
        row_map = NearestCenters(check_for(model, dataset), model.centers, 3)
        distances, labels = engine.map(row_map, [(np.float32, (3,)), (np.int32, (3,))])
        writer = (lambda *_, top_labels, **__: written.append(top_labels)), None
        label(engine, dataset, model, top=3, open_writer=lambda: writer)
        moved, _ = add_rows(engine, dataset, model)
    expected = oracle.squared_distances(ROWS, ROWS[:6])
    np.testing.assert_array_equal(labels, expected.argsort(axis=1)[:, :3])
    np.testing.assert_array_equal(np.concatenate(written), labels)
    np.testing.assert_allclose(distances**2, np.sort(expected)[:, :3], rtol=1e-6)
    sums, totals, counts, _ = oracle.totals(ROWS, ROWS[:6], weights)
    np.testing.assert_allclose(moved.centers, sums / totals[:, None], rtol=1e-6)
    assert (moved.weights.tolist(), moved.sizes.tolist()) == (totals.tolist(), counts.tolist())
