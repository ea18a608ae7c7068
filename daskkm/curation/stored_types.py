"""What Parquet files say of their columns beyond the values: categories, and pandas' types and index.

Rows are read and sorted as plain values, so ``export`` puts this back as it writes.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

_TEXT = (pa.string(), pa.large_string())


class StoredTypes(NamedTuple):
    """Of one file, which stands for its table."""

    schema: pa.Schema
    categories: Mapping[str, pa.Array]  # of the ordered columns, least first

    @classmethod
    def of(cls, file: pq.ParquetFile) -> StoredTypes:
        schema = file.schema_arrow
        ordered = [field.name for field in schema if _is_coded(field) and field.type.ordered]
        first = next(file.iter_batches(1, columns=ordered), None) if ordered else None
        return cls(schema, {name: first[name].dictionary for name in ordered} if first else {})


def _is_coded(field: pa.Field) -> bool:
    return pa.types.is_dictionary(field.type) and field.type.value_type in _TEXT


def restored(
    fields: Mapping[str, pa.Field], tables: Sequence[StoredTypes]
) -> tuple[dict[str, pa.Field], dict[str, pa.Array], dict[str, str]]:
    """From the fields to write, by their names in the input: the same as they were stored, the ordered
    categories, and the schema's metadata."""
    fields, remaining, categories = dict(fields), set(fields), dict[str, pa.Array]()
    columns, index = [], list[str]()  # for pandas
    for table in tables:
        pandas, same = table.schema.pandas_metadata or {}, {}
        for stored in (each for each in table.schema if each.name in remaining):
            remaining.remove(stored.name)
            field, order = fields[stored.name], table.categories.get(stored.name, ())
            if _is_coded(stored) and field.type in _TEXT:
                # Other files may have further categories, for which narrow codes would not do.
                kind = pa.dictionary(pa.int32(), pa.string(), ordered=len(order) > 0)
                fields[stored.name] = pa.field(field.name, kind, metadata=stored.metadata)
                categories |= {field.name: order} if len(order) else {}
            elif stored.type != field.type or pa.types.is_nested(field.type):
                continue
            same[stored.name] = field.name
        own_index = []
        for each in pandas.get("index_columns", ()):
            if isinstance(each, str):
                own_index += [same[each]] if each in same else []
            elif each["name"] in remaining:  # a RangeIndex, which is stored as its bounds
                own_index.append(name := fields[each["name"]].name)
                types = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
                columns.append({"name": name, "field_name": name, **types})
        index = index or own_index
        for column in pandas.get("columns", ()):
            if (name := same.get(column.get("field_name"))) is not None:
                is_unnamed = column["name"] is None and name in index
                columns.append(column | {"field_name": name, "name": None if is_unnamed else name})
    pandas = {"index_columns": index, "column_indexes": [], "columns": columns}
    return fields, categories, {"pandas": json.dumps(pandas)} if columns else {}


def without_column(schema: pa.Schema, name: str | None) -> pa.Schema:
    if name is None:
        return schema
    schema = schema.remove(schema.get_field_index(name))
    if pandas := schema.pandas_metadata:
        pandas["index_columns"] = [each for each in pandas["index_columns"] if each != name]
        pandas["columns"] = [each for each in pandas["columns"] if each["field_name"] != name]
        schema = schema.with_metadata({"pandas": json.dumps(pandas)})
    return schema


def with_categories(rows: pa.Table, categories: Mapping[str, pa.Array]) -> pa.Table:
    """Code the ordered columns. Values that only later files have come last, as when pandas reads those."""
    for name in categories.keys() & rows.column_names:
        values = rows[name].combine_chunks().cast(pa.string())
        order = pa.concat_arrays([categories[name].cast(pa.string()), values.drop_null()]).unique()
        coded = pa.DictionaryArray.from_arrays(pc.index_in(values, order), order, ordered=True)
        rows = rows.set_column(rows.schema.get_field_index(name), name, coded)
    return rows
