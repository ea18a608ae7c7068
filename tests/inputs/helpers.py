"""Small data sets, and ways to read a source as the engine does."""

import pickle
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xarray as xr

from daskkm.outputs.labels import create_label_writer


def table(n_rows=100, width=6, dtype="float32", seed=0):
    return np.random.default_rng(seed).uniform(1, 100, (n_rows, width)).astype(dtype)


def read_all(source, target_rows=32):
    """Every block, from a copy of the source as a worker gets it, through one reused buffer."""
    source = pickle.loads(pickle.dumps(source))
    edges = source.block_edges(target_rows)
    assert (edges[0], edges[-1], edges.dtype) == (0, source.shape[0], np.int64)
    assert np.diff(edges).min() > 0
    buffer = np.empty((np.diff(edges).max(), source.shape[1]), source.dtype)
    blocks = []
    for start, stop in pairwise(edges.tolist()):
        buffer[...] = 77
        block = source.read(start, stop, buffer[: stop - start])
        assert block.flags.c_contiguous
        assert block.dtype == source.dtype
        assert source.in_memory or np.shares_memory(block, buffer)
        blocks.append(block.copy())
    source.close()
    return np.concatenate(blocks)


def rows_of(dataset, target_rows=32):
    values = dataset.values
    return values.compute() if hasattr(values, "dask") else read_all(values, target_rows)


def list_column(rows, kind="fixed"):
    fixed = pa.FixedSizeListArray.from_arrays(pa.array(rows.ravel()), rows.shape[1])
    item = fixed.type.value_type
    return fixed.cast({"fixed": fixed.type, "list": pa.list_(item), "large": pa.large_list(item)}[kind])


def write_parquet(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def image_cube(dtype="float32"):
    """Three bands of 9 × 7 pixels, with a map's coordinates."""
    return xr.DataArray(
        table(3, 63, dtype).reshape(3, 9, 7),
        dims=("band", "y", "x"),
        coords={
            "band": [1, 2, 3],
            "y": ("y", np.arange(9) * -30.0, {"units": "m"}),
            "x": np.arange(7) * 30.0,
            "spatial_ref": ((), 0, {"crs_wkt": "a projection"}),
        },
        attrs={"grid_mapping": "spatial_ref"},
        name="scene",
    )


def pixels(cube):
    return cube.transpose(..., "band").values.reshape(-1, cube.sizes["band"])


def write_labels(folder, dataset, format="zarr", target_rows=32):
    """Label row i with i, at distance i / 2, writing the blocks backwards from a pickled writer."""
    edges = dataset.values.block_edges(target_rows)
    writer = create_label_writer(folder, dataset, edges, format)
    on_worker = pickle.loads(pickle.dumps(writer))
    for start, stop in reversed(list(pairwise(edges.tolist()))):
        on_worker.write(start, np.arange(start, stop), np.arange(start, stop) / 2)
    writer.finish()
    return writer
