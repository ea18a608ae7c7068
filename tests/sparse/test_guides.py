"""The Python in the guides runs, and finds what the sample data holds."""

from sklearn.metrics import adjusted_rand_score

from tests.product.test_shipped import SAMPLE_DATA, run_snippets


def test_sparse_rows():
    labels = run_snippets("docs/sparse.md")["labels"]
    assert labels[0] == labels[1] != labels[2] == labels[3]


def test_single_cells(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SAMPLE_DATA["cells"](tmp_path / "demo/cells.h5ad", n_cells=400)
    guide = run_snippets("docs/single-cells.md")
    for labels in (guide["adata"].obs["kmeans"], guide["labels"]):
        assert adjusted_rand_score(guide["adata"].obs["cell_type"], labels) == 1
