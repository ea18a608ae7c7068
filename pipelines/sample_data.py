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


def corpus(path, n_rows=20_000, n_features=64):
    """A synthetic crawl in Hive's folders, a benchmark that has leaked into it, and a later crawl.

    Topics are of very unequal size. A fifth of the rows nearly repeat another, and then have its text.
    """
    import pandas as pd

    rng = np.random.default_rng(0)
    fields = ["law", "sport", "music", "cooking", "physics", "travel"]
    topics = np.repeat(rng.standard_normal((6, n_features)), 10, axis=0)
    topics += 0.7 * rng.standard_normal(topics.shape)
    n_all = n_rows + n_rows // 10
    topic = rng.choice(60, n_all, p=rng.dirichlet(np.ones(60)))
    vectors = topics[topic] + 0.7 * rng.standard_normal((n_all, n_features))
    page, copies = np.arange(n_all), np.arange(4, n_all, 5)
    page[copies] = 5 * (rng.zipf(1.2, len(copies)) % (n_rows // 5))
    frame = pd.DataFrame(
        {
            "id": [f"doc-{row}" for row in range(n_all)],
            "text": [f"Page {each} on {fields[topic[each] // 10]}, topic {topic[each]}" for each in page],
            "quality": rng.random(n_all).round(3),
            "lang": rng.choice(["de", "en", "fr"], n_all),
            "embedding": list((vectors[page] + 0.02 * rng.standard_normal(vectors.shape)).astype(np.float32)),
        }
    )
    for name, rows in (("crawl", frame[:n_rows]), ("later", frame[n_rows:])):
        (path / name).mkdir(parents=True, exist_ok=True)
        rows.to_parquet(
            path / name, index=False, partition_cols=["lang"], basename_template="part-{i}.parquet"
        )
    frame[1:n_rows:50][["text", "embedding"]].to_parquet(path / "benchmark.parquet", index=False)


def scene(path, height=480, width=640):
    """A synthetic four-band GeoTIFF with five kinds of cover and a corner of no-data."""
    import rasterio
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
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 400_000, 0, -10, 5_000_000)}
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(path, "w", "COG", width, height, 4, dtype="int16", nodata=-9999, **place) as raster:
        raster.write(bands)
        raster.descriptions = ("blue", "green", "red", "nir")


def cells(path, n_cells=3000, n_genes=500, n_types=6):
    """Synthetic single cells of a few types as .h5ad: sparse log counts, and their principal components."""
    import anndata
    from scipy.sparse import csr_matrix
    from sklearn.decomposition import PCA

    rng = np.random.default_rng(0)
    kinds = rng.integers(n_types, size=n_cells)
    counts = csr_matrix(rng.poisson(rng.gamma(0.15, 1.5, (n_types, n_genes))[kinds]), dtype=np.float32)
    data = anndata.AnnData(counts.log1p(), {"cell_type": [f"type-{kind}" for kind in kinds]})
    data.obs_names = [f"cell-{number}" for number in range(n_cells)]
    data.var_names = [f"gene-{number}" for number in range(n_genes)]
    data.obsm["X_pca"] = PCA(50, random_state=0).fit_transform(data.X)
    path.parent.mkdir(parents=True, exist_ok=True)
    data.write_h5ad(path)


if __name__ == "__main__":
    writers = {writer.__name__: writer for writer in (photographs, embeddings, shards, corpus, scene, cells)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=writers)
    parser.add_argument("path", type=Path)
    arguments = parser.parse_args()
    writers[arguments.kind](arguments.path)
    print(f"Wrote {arguments.path}")
