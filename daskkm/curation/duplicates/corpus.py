"""The rows of a search in their order of precedence: the references, and then the input."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from daskkm.curation.exported_columns import has_vectors
from daskkm.curation.runs import sortable
from daskkm.curation.stages import refuse_unusable
from daskkm.errors import InputError, StoreError
from daskkm.inputs.choice import check_same_features
from daskkm.inputs.opened import Dataset
from daskkm.inputs.sources.base import ColumnReader
from daskkm.inputs.values import counted
from daskkm.protocols import center_dtype

_OF_THE_INPUT_ALONE = ("weights", "keep", "metadata")
_MAY_NOT_APPLY = (
    ("array", "columns", "variables", "feature_dim"),
    ("delimiter", "decimal", "header", "skip_rows", "encoding"),
    ("ids",),
)
_SIGN = np.uint64(2**63)


def open_reference(
    opener: Callable[[Mapping[str, Any]], Dataset], options: Mapping[str, Any], dataset: Dataset
) -> Dataset:
    """Open a reference with as many of the input's ``options`` as apply to it."""
    keep, options = options.get("keep") or (), {**options, **dict.fromkeys(_OF_THE_INPUT_ALONE)}
    if dataset.choice.ids is None and options.get("ids"):  # a file of ids belongs to the input's rows
        options["ids"] = None
    given = [keys for keys in _MAY_NOT_APPLY if any(options.get(key) is not None for key in keys)]
    attempts = [
        options | {key: None for keys in left_out for key in keys}
        for left_out in product(*(((), keys) for keys in given))
    ]
    last = attempts[-1]
    if has_vectors(dataset):  # as export wrote them, perhaps beside other lists of numbers
        attempts.append(last | {"columns": ("vector",)})

    def opened(attempt: Mapping[str, Any]) -> Dataset:
        reference = opener(attempt)
        if shown := [name for name in keep if name in reference.field_names]:  # for the report alone
            with suppress(InputError):
                return replace(reference, kept=opener({**attempt, "keep": tuple(shown)}).kept)
        return reference

    for attempt in attempts:
        try:
            return opened(attempt)
        except StoreError:
            raise
        except InputError:
            continue
    return opened(last)  # for its error


class Precedence(NamedTuple):
    """A column of the input. Rows with higher values come first, and those with none last."""

    reader: ColumnReader
    name: str

    @classmethod
    def among_kept(cls, dataset: Dataset, name: str) -> Precedence:
        for reader in dataset.kept:
            if name in reader.schema.names:
                _descending(reader.schema.empty_table().select([name]))
                return cls(reader, name)
        raise InputError(
            f"to prefer by {name!r}, keep it when opening the input: open_data(..., keep={name!r})"
        )

    def read(self, start: int, stop: int) -> pa.Table:
        return self.reader.read_table(start, stop).select([self.name])


def open_preferring(
    opener: Callable[..., Dataset], keep: Sequence[str], name: str
) -> tuple[Dataset, Precedence]:
    """The input and its column ``name``, which is no feature, and is read without the kept columns."""
    dataset = opener(keep=list(dict.fromkeys([*keep, name])))
    alone = opener(keep=[name], _fitted=dataset.features) if keep else dataset
    kept = opener(keep=keep, _fitted=dataset.features).kept if keep else ()
    return replace(dataset, kept=kept), Precedence.among_kept(alone, name)


class Corpus:
    """A row's position counts through the references and then the input. Its rank gives its precedence."""

    def __init__(
        self, dataset: Dataset, references: Sequence[Dataset] = (), preferred: Precedence | None = None
    ) -> None:
        self.dataset, self.references, self.preferred = dataset, tuple(references), preferred
        for reference in references:
            refuse_unusable(reference, "a search for duplicates")
            if reference.n_features != dataset.n_features:
                raise InputError(
                    f"the reference {reference.description} has {reference.n_features} features, "
                    f"and the input has {dataset.n_features}"
                )
            for name in {"label", "distance"}.intersection(reference.choice.features):
                if f"{name}_input" in set(reference.field_names) - set(dataset.field_names):
                    raise InputError(
                        f"{name!r} is a feature, but in the reference {reference.description} that column "
                        f"comes from a fit, and the rows' own is '{name}_input'; export them without the fit"
                    )
            try:
                check_same_features(dataset.features, reference.features)
            except InputError as error:
                raise InputError(
                    f"the reference {reference.description} is unlike the input: {error}"
                ) from None
        self.starts = np.cumsum([0, *(counted(each.values).shape[0] for each in references)])
        self.first_position = int(self.starts[-1])  # of the input
        self.datasets = (*self.references, dataset)
        self.unit_dtype = np.result_type(*(center_dtype(each.values.dtype) for each in self.datasets))
        self.least_row_bytes = dataset.n_features * min(each.values.dtype.itemsize for each in self.datasets)
        self.rank_dtype = np.dtype(np.int64 if preferred is None else "S16")

    @property
    def id_type(self) -> pa.DataType:
        """Of ``duplicate_of``. Ids of differing types become text."""
        schemas = [each.row_columns.without_kept().schema for each in self.datasets]
        plain = {sortable(schema.empty_table()).schema.types[0] for schema in schemas}
        return schemas[-1].types[0] if len(plain) == 1 else pa.large_string()

    def locate(self, position: int) -> tuple[int, int]:
        """The number of the dataset that holds a position, and the row in it."""
        number = int(np.searchsorted(self.starts, position, side="right")) - 1
        return number, position - int(self.starts[number])

    def other_fingerprints(self) -> list[str]:
        """Of all but the input itself."""
        parts = [part for each in self.references for part in (each.values, each.ids)]
        return [
            part.fingerprint()
            for part in (*parts, self.preferred and self.preferred.reader)
            if part is not None
        ]


def ranks_of(positions: np.ndarray, preferred: pa.Table | None, dtype: np.dtype) -> np.ndarray:
    """Values that sort in order of precedence: positions, or bytes that end with them."""
    if dtype.kind == "i":
        return positions
    first = np.zeros(len(positions), np.uint64) if preferred is None else _descending(preferred)
    return np.stack([first, positions.astype(np.uint64)], axis=1).astype(">u8").view(dtype)[:, 0]


def positions_of(ranks: np.ndarray) -> np.ndarray:
    return (
        ranks if ranks.dtype.kind == "i" else np.ascontiguousarray(ranks).view(">u8")[1::2].astype(np.int64)
    )


def _descending(table: pa.Table) -> np.ndarray:
    """Unsigned integers that are least for the highest values, and greatest for missing ones."""
    column = sortable(table).column(0)
    kind, missing = column.type, column.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
    if pa.types.is_temporal(kind) and kind.bit_width <= 64:
        column = column.view(pa.int32() if kind.bit_width == 32 else pa.int64())
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        bits = (column.cast(pa.float64()).fill_null(0).to_numpy() + 0.0).view(np.uint64)  # no negative zero
        ascending = np.where(bits & _SIGN, ~bits, bits | _SIGN)
    elif pa.types.is_unsigned_integer(kind) and kind.bit_width == 64:
        ascending = np.minimum(column.fill_null(0).to_numpy(), ~np.uint64(1)) + np.uint64(1)  # 0 is for none
    elif pa.types.is_integer(column.type) or pa.types.is_boolean(kind):
        ascending = column.cast(pa.int64()).fill_null(0).to_numpy().view(np.uint64) ^ _SIGN
    else:
        raise InputError(
            f"prefer needs a column of numbers or times, and {table.column_names[0]!r} holds {kind}"
        )
    return ~np.where(missing, np.uint64(0), ascending)
