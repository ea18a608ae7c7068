"""Write an input for one of the pipelines beside this file. Nothing is downloaded."""

import argparse
from pathlib import Path

import numpy as np


def photographs(path):
    """The two photographs that ship with scikit-learn, side by side, as a cube in Zarr."""
    import xarray as xr
    from sklearn.datasets import load_sample_images

    pixels = xr.DataArray(
        np.concatenate(load_sample_images().images, axis=1),
        dims=("y", "x", "channel"),
        coords={"channel": np.array(["red", "green", "blue"], object)},
        name="pixels",
    )
    pixels.chunk(y=64).to_zarr(path, mode="w", consolidated=False)


def embeddings(path, n_shards=12, shard_rows=5000, n_features=96):
    """Synthetic float16 embeddings around 400 topics, as Parquet shards with string ids."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)
    topics = rng.standard_normal((400, n_features))
    path.mkdir(parents=True, exist_ok=True)
    for shard in range(n_shards):
        rows = rng.choice(topics, shard_rows) + 0.6 * rng.standard_normal((shard_rows, n_features))
        vectors = pa.FixedSizeListArray.from_arrays(rows.astype(np.float16).ravel(), n_features)
        ids = [f"doc-{shard * shard_rows + row}" for row in range(shard_rows)]
        pq.write_table(pa.table({"id": ids, "embedding": vectors}), path / f"part-{shard}.parquet")


def shards(path, n_shards=12, shard_rows=5000, n_features=96):
    """Synthetic float16 embeddings as .npy shards. Every hundredth row nearly repeats the one before it."""
    rng = np.random.default_rng(0)
    topics = rng.standard_normal((400, n_features))
    path.mkdir(parents=True, exist_ok=True)
    for shard in range(n_shards):
        rows = rng.choice(topics, shard_rows) + 0.6 * rng.standard_normal((shard_rows, n_features))
        rows[99::100] = rows[98:-1:100] + 0.01 * rng.standard_normal((shard_rows // 100, n_features))
        np.save(path / f"part-{shard}.npy", rows.astype(np.float16))


def scene(path, height=480, width=640):
    """A synthetic four-band scene with five kinds of cover and a corner of no-data."""
    import xarray as xr
    from scipy.ndimage import gaussian_filter

    rng = np.random.default_rng(0)
    spectra = np.array(
        [
            [600, 500, 300, 150],  # water
            [1500, 1900, 2400, 3000],  # bare soil
            [500, 1000, 700, 4600],  # crops
            [250, 450, 300, 2700],  # forest
            [2600, 2700, 2800, 2600],  # rock
        ]
    )
    terrain = sum(gaussian_filter(rng.standard_normal((height, width)), size) * size**1.6 for size in (4, 30))
    cover = np.digitize(terrain, np.quantile(terrain, [0.2, 0.3, 0.6, 0.92]))
    bands = (spectra[cover] + rng.normal(0, 70, (height, width, 4))).astype(np.int16).transpose(2, 0, 1)
    bands[:, np.add(*np.indices((height, width))) < height // 3] = -9999
    cube = xr.DataArray(
        bands,
        dims=("band", "y", "x"),
        coords={
            "band": np.array(["blue", "green", "red", "nir"], object),
            "y": 5_000_000.0 - 10 * np.arange(height),
            "x": 400_000.0 + 10 * np.arange(width),
        },
        attrs={"_FillValue": -9999},
        name="reflectance",
    )
    cube.chunk(y=128).to_zarr(path, mode="w", consolidated=False)


if __name__ == "__main__":
    writers = {writer.__name__: writer for writer in (photographs, embeddings, shards, scene)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=writers)
    parser.add_argument("path", type=Path)
    arguments = parser.parse_args()
    writers[arguments.kind](arguments.path)
    print(f"Wrote {arguments.path}")
