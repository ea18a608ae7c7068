"""AnnData files and objects, as anndata writes them."""

import json

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp

from daskkm import KMeans, open_data, start_cluster
from daskkm.errors import InputError
from tests import oracle
from tests.product.commands import centers

pytestmark = pytest.mark.filterwarnings("ignore:Writing zarr v2")


def cells(n_cells=300, n_genes=40):
    rng = np.random.default_rng(0)
    counts = sp.csr_matrix(rng.poisson(0.2, (n_cells, n_genes)).astype(np.float32))
    obs = {
        "donor": pd.Categorical(rng.choice(["a", "b", None], n_cells)),
        "weight": rng.random(n_cells),
        "depth": pd.array([None, *range(1, n_cells)], "Int64"),
    }
    data = ad.AnnData(
        counts.log1p(),
        pd.DataFrame(obs, [f"cell-{at}" for at in range(n_cells)]),
        pd.DataFrame(index=[f"gene-{at}" for at in range(n_genes)]),
        obsm={"spatial": rng.random((n_cells, 2)), "X_pca": rng.random((n_cells, 10), np.float32)},
        layers={"counts": counts, "scaled": counts.toarray() - 0.2, "by_gene": counts.tocsc()},
    )
    data.obsm["scores"] = pd.DataFrame(rng.random((n_cells, 3)), data.obs_names, ["t", "b", "nk"])
    data.raw = data[:, :7].copy()
    return data


CELLS = cells()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cells")
    CELLS.write_h5ad(folder / "cells.h5ad", compression="gzip")
    CELLS.write_zarr(folder / "cells.zarr")
    return folder


@pytest.fixture(scope="module", params=["object", "backed", "cells.h5ad", "cells.zarr"])
def data(request, folder):
    if request.param == "backed":
        return ad.read_h5ad(folder / "cells.h5ad", backed="r")
    return CELLS if request.param == "object" else folder / request.param


def dense(values):
    return values.toarray() if sp.issparse(values) else np.asarray(values)


def rows_of(dataset):
    return dense(dataset.values.read(0, dataset.values.shape[0]))


def test_x_is_the_default_with_the_names_of_cells_and_genes(data):
    dataset = open_data(data)
    np.testing.assert_array_equal(rows_of(dataset), dense(CELLS.X))
    assert dataset.row_columns.read(0, 300)["id"].to_pylist() == list(CELLS.obs_names)
    model = KMeans(3, random_state=0).fit(data)
    assert list(model.feature_names_in_) == list(CELLS.var_names)
    np.testing.assert_array_equal(model.labels_, oracle.assign(dense(CELLS.X), model.cluster_centers_)[0])


@pytest.mark.parametrize(
    ("options", "expected", "names"),
    [
        ({"array": "X_pca", "columns": slice(4)}, CELLS.obsm["X_pca"][:, :4], None),
        ({"array": "obsm/spatial"}, CELLS.obsm["spatial"], None),
        ({"array": "counts", "columns": slice(2)}, CELLS.layers["counts"][:, :2], ("gene-0", "gene-1")),
        ({"array": "scaled", "columns": slice(1)}, CELLS.layers["scaled"][:, :1], ("gene-0",)),
        ({"array": "by_gene"}, CELLS.layers["counts"], tuple(CELLS.var_names)),
        ({"array": "scores", "columns": slice(1, 3)}, CELLS.obsm["scores"].iloc[:, 1:], ("b", "nk")),
        ({"array": "scores", "columns": ["nk", "t"]}, CELLS.obsm["scores"][["nk", "t"]], ("nk", "t")),
        ({"array": "raw"}, CELLS.X[:, :7], tuple(CELLS.var_names[:7])),
        ({"columns": ["gene-9", "gene-2"]}, CELLS.X[:, [9, 2]], ("gene-9", "gene-2")),
        ({"array": "scaled", "columns": "gene-3"}, CELLS.layers["scaled"][:, [3]], ("gene-3",)),
    ],
)
def test_choosing_a_matrix_and_its_columns(data, options, expected, names):
    dataset = open_data(data, **options)
    np.testing.assert_array_equal(rows_of(dataset), dense(expected))
    assert dataset.feature_names == names


def test_obs_columns_serve_as_weights_and_are_kept(data):
    dataset = open_data(data, weights="weight", keep=["donor", "depth"])
    np.testing.assert_array_equal(dataset.weights.read(0, 300)[:, 0], CELLS.obs["weight"])
    table = dataset.row_columns.read(0, 300)
    assert table["donor"].to_pylist() == [None if pd.isna(name) else name for name in CELLS.obs["donor"]]
    assert table["depth"].to_pylist() == [None, *range(1, 300)]
    assert table["depth"].type == "int64"


def test_refusals_name_the_choices(data):
    for options, words in [
        ({"array": "X_umap"}, "no array 'X_umap'.*'obsm/X_pca'"),
        ({"columns": ["gene-1", "CD4"]}, "no feature 'CD4'"),
        ({"weights": "size"}, "'size'.*'weight'"),
        ({"weights": "donor"}, "'donor' of .* holds"),
        ({"keep": "size"}, "no column 'size'"),
    ]:
        with pytest.raises(InputError, match=words):
            open_data(data, **options)


def test_an_obsm_array_is_never_the_default(tmp_path):
    data = ad.AnnData(obs=CELLS.obs, obsm={"spatial": CELLS.obsm["spatial"]})
    data.write_h5ad(tmp_path / "x.h5ad")
    for given in (data, tmp_path / "x.h5ad", ad.read_h5ad(tmp_path / "x.h5ad", backed="r")):
        with pytest.raises(InputError, match=r"no array 'X'.*'obsm/spatial'"):
            open_data(given)


@pytest.mark.parametrize("name", ["cells.h5ad", "cells.zarr"])
def test_paths_into_a_file(folder, name):
    np.testing.assert_array_equal(rows_of(open_data(folder / name / "obsm/X_pca")), CELLS.obsm["X_pca"])
    dataset = open_data(folder / name / "X", weights=str(folder / name / "obs/weight"))
    np.testing.assert_array_equal(rows_of(dataset), dense(CELLS.X))
    np.testing.assert_array_equal(dataset.weights.read(0, 300)[:, 0], CELLS.obs["weight"])


def test_views_and_backed_matrices(folder):
    backed, chosen = ad.read_h5ad(folder / "cells.h5ad", backed="r"), np.arange(300) % 3 == 0
    assert not open_data(backed).in_memory
    np.testing.assert_array_equal(rows_of(open_data(backed.X)), dense(CELLS.X))
    for view in (CELLS[chosen], backed[chosen]):
        dataset = open_data(view)
        np.testing.assert_array_equal(rows_of(dataset), dense(CELLS.X[chosen]))
        assert dataset.row_columns.read(1, 2)["id"].to_pylist() == ["cell-3"]


def test_a_lazy_object_is_told_to_give_its_path_and_its_matrix_is_a_dask_array(folder):
    lazy = ad.experimental.read_lazy(folder / "cells.zarr")
    with pytest.raises(InputError, match="pass the path of its file"):
        open_data(lazy)
    model = KMeans(3, random_state=0).fit(open_data(lazy.X, columns=slice(2, 9)))
    expected = oracle.assign(dense(CELLS.X[:, 2:9]), model.cluster_centers_)[0]
    np.testing.assert_array_equal(model.labels_, expected)


@pytest.mark.parametrize(("name", "at", "value"), [("indices", 5, 40), ("indices", 5, -1), ("indptr", 9, 0)])
def test_damaged_indices_never_reach_the_loops(tmp_path, name, at, value):
    CELLS.write_h5ad(tmp_path / "x.h5ad")
    with h5py.File(tmp_path / "x.h5ad", "r+") as file:
        file["X"][name][at] = value
    with pytest.raises(InputError, match="damaged"):
        KMeans(3).fit(tmp_path / "x.h5ad")


@pytest.mark.filterwarnings("ignore::anndata.OldFormatWarning")
def test_categories_of_anndata_0_7_are_not_their_codes(tmp_path):
    ad.AnnData(np.eye(3), {"dose": np.int8([1, 0, 1]), "donor": np.int8([0, -1, 1])}).write_h5ad(
        tmp_path / "x.h5ad"
    )
    with h5py.File(tmp_path / "x.h5ad", "r+") as file:
        for name, categories in {"dose": [5, 7], "donor": ["a", "b"]}.items():
            stored = file.create_dataset(f"obs/__categories/{name}", data=categories)
            file["obs"][name].attrs["categories"] = stored.ref
    with pytest.raises(InputError, match=r"from anndata 0\.7.*read_h5ad"):
        open_data(tmp_path / "x.h5ad", weights="dose", keep="donor")


def test_a_lost_zarr_chunk_is_refused(tmp_path):
    ad.AnnData(CELLS.X).write_zarr(tmp_path / "x.zarr")
    next(path for path in (tmp_path / "x.zarr/X/data").rglob("0") if path.is_file()).unlink()
    with pytest.raises(InputError, match=r"1 chunk\(s\) were never written.*X/data"):
        open_data(tmp_path / "x.zarr")


def test_the_command_fits_chosen_genes_and_predicts_with_them(command, folder):
    genes = ["--columns", "gene-9,gene-2,gene-30"]
    command("fit", folder / "cells.h5ad", *genes, "-k", 3, "--keep", "donor", "-o", "fit").succeeded()
    command("predict", "fit", folder / "cells.zarr", "--label-format", "parquet", "-o", "out").succeeded()
    written = pq.read_table("out/labels.parquet")
    assert written["id"].to_pylist() == list(CELLS.obs_names)
    expected = oracle.assign(dense(CELLS.X[:, [9, 2, 30]]), centers("fit"))[0]
    np.testing.assert_array_equal(written["label"], expected)


@pytest.mark.slow
def test_workers_give_the_bits_of_one_process(command, tmp_path):
    data = cells(30_000, 100)
    data.write_h5ad(tmp_path / "x.h5ad")
    sp.save_npz(tmp_path / "x.npz", data.X)
    options = {"max_iter": 3, "random_state": 0}
    expected = KMeans(6, **options).fit(data.X)
    sampled = KMeans(6, sample_size=5000, **options).fit(data.X)
    with start_cluster({"kind": "local", "workers": 2, "threads": 1, "memory_limit": "1GB"}) as client:
        for given in (data.X, tmp_path / "x.h5ad", tmp_path / "x.npz"):
            model = KMeans(6, **options).fit(given)
            np.testing.assert_array_equal(model.cluster_centers_, expected.cluster_centers_)
            np.testing.assert_array_equal(model.labels_, expected.labels_)
        model = KMeans(6, sample_size=5000, **options).fit(tmp_path / "x.h5ad")
        np.testing.assert_array_equal(model.cluster_centers_, sampled.cluster_centers_)
        model = KMeans(6, **options).fit(ad.experimental.read_lazy(tmp_path / "x.h5ad").X)
        np.testing.assert_array_equal(model.labels_, oracle.assign(dense(data.X), model.cluster_centers_)[0])
        command("fit", "x.h5ad", "-k", 6, "-o", "out", "--scheduler", client.scheduler.address).succeeded()
    assert json.loads((tmp_path / "out/run.json").read_text())["plan"]["data_bytes"] < 30_000 * 100 * 2


@pytest.mark.parametrize("store", ["cells.h5ad", "cells.zarr"])
@pytest.mark.parametrize("inner", ["X", "obsm/X_pca", "obsm/scores", "layers/counts", "raw/X"])
def test_a_path_into_a_store_keeps_the_names_of_cells_and_genes(folder, store, inner):
    dataset, expected = open_data(folder / store / inner, keep="donor"), open_data(CELLS, array=inner)
    np.testing.assert_array_equal(rows_of(dataset), rows_of(expected))
    assert dataset.feature_names == expected.feature_names
    assert dataset.row_columns.read(0, 300)["id"].to_pylist() == list(CELLS.obs_names)


def test_raw_by_itself_is_told_the_way_in():
    with pytest.raises(InputError, match="array='raw'"):
        open_data(CELLS.raw)


def test_a_sparse_x_is_taken_and_not_the_only_dense_array(tmp_path):
    ad.AnnData(CELLS.X, obsm={"spatial": CELLS.obsm["spatial"]}).write_h5ad(tmp_path / "x.h5ad")
    np.testing.assert_array_equal(rows_of(open_data(tmp_path / "x.h5ad")), dense(CELLS.X))


@pytest.mark.parametrize(
    "options", [{"array": "scaled"}, {"array": "X_pca", "columns": slice(2, 6)}, {"array": "raw"}]
)
def test_a_model_reads_the_matrix_of_its_fit(data, folder, options):
    model = KMeans(3, random_state=0).fit(open_data(folder / "cells.h5ad", **options))
    for given in (data, open_data(data, keep="donor")):
        np.testing.assert_array_equal(model.predict(given), model.labels_)


def test_x_does_not_stand_in_for_the_layer_of_a_fit():
    model = KMeans(3, random_state=0).fit(open_data(CELLS, array="scaled"))
    with pytest.raises(InputError, match="fitted on 'layers/scaled', which"):
        model.predict(ad.AnnData(CELLS.X, var=CELLS.var, layers={"counts": CELLS.X}))


@pytest.mark.parametrize("genes", ["features/name", "gene_names"])
def test_the_hdf5_of_10x_genomics(tmp_path, genes):
    by_gene = sp.csc_matrix(CELLS.layers["counts"].T.astype(np.int32))
    with h5py.File(tmp_path / "filtered.h5", "w") as file:
        matrix = file.create_group("matrix" if "/" in genes else "GRCh38")
        matrix.update({name: getattr(by_gene, name) for name in ("data", "indices", "indptr", "shape")})
        matrix["barcodes"], matrix[genes] = (
            names.to_numpy("S") for names in (CELLS.obs_names, CELLS.var_names)
        )
    dataset = open_data(tmp_path / "filtered.h5")
    np.testing.assert_array_equal(rows_of(dataset), dense(CELLS.layers["counts"]))
    assert dataset.feature_names == tuple(CELLS.var_names)
    assert dataset.row_columns.read(0, 300)["id"].to_pylist() == list(CELLS.obs_names)


def test_a_modality_of_mudata_is_read_by_its_path(tmp_path):
    with h5py.File(tmp_path / "x.h5mu", "w") as file:
        file.attrs["encoding-type"] = "MuData"
        ad.io.write_elem(file.create_group("mod"), "rna", CELLS)
    with pytest.raises(InputError, match="is MuData; add to its path /mod/ and one of 'rna'"):
        open_data(tmp_path / "x.h5mu")
    dataset = open_data(tmp_path / "x.h5mu/mod/rna", array="X_pca", keep="depth")
    np.testing.assert_array_equal(rows_of(dataset), CELLS.obsm["X_pca"])
    assert dataset.row_columns.read(1, 2).to_pydict() == {"id": ["cell-1"], "depth": [1]}


def test_several_files_are_shards(tmp_path):
    CELLS[:120].copy().write_h5ad(tmp_path / "a.h5ad")
    CELLS[120:].copy().write_h5ad(tmp_path / "b.h5ad")
    dataset = open_data(tmp_path, keep="donor", weights="weight")
    np.testing.assert_array_equal(rows_of(dataset), dense(CELLS.X))
    assert dataset.row_columns.read(119, 121).to_pydict() == {
        "id": ["cell-119", "cell-120"],
        "donor": [None if pd.isna(each) else each for each in CELLS.obs["donor"][119:121]],
    }
    model = KMeans(3, random_state=0).fit(dataset)
    np.testing.assert_array_equal(model.labels_, oracle.assign(dense(CELLS.X), model.cluster_centers_)[0])
    CELLS[120:, ::-1].copy().write_h5ad(tmp_path / "b.h5ad")
    with pytest.raises(InputError, match="differ in their feature_names"):
        open_data(tmp_path)
