"""The commands and snippets of the embedding guides, as they are written."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import daskkm
from tests.product.commands import ROOT, record

pytestmark = pytest.mark.slow

SAMPLE_DATA = runpy.run_path(str(ROOT / "pipelines/sample_data.py"))


@pytest.fixture
def follow(command, tmp_path):
    """Runs a page's daskkm commands and Python blocks in order, and returns the names that they define."""
    shutil.copytree(ROOT / "pipelines", tmp_path / "pipelines")

    def run(page):
        names = {}
        for kind, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
            if kind == "python":
                exec(compile(block, page, "exec"), names)
            for line in re.findall(r"^daskkm (.*)", block, re.MULTILINE):
                if "--cluster" not in line:
                    command(*shlex.split(line)).succeeded()
        return names

    return run


def test_embedding_index(follow, tmp_path):
    SAMPLE_DATA["embeddings"](tmp_path / "demo/embeddings", shard_rows=500, n_features=16)
    guide = follow("docs/embedding-index.md")
    labels = pd.read_parquet("demo/embedding-index/labels.parquet")
    assert guide["one_list"]["id"].to_pylist() == labels.id[labels.label == 7].tolist()
    assert guide["index"].ntotal == 6000
    assert guide["found"] == ["doc-0", "doc-1", "doc-2"]
    assert guide["nearest"]["id"].to_pylist() == ["doc-0"]
    (index,) = guide["stored"].stats.index_stats("embedding_idx")["indices"]
    np.testing.assert_allclose(index["centroids"], guide["model"].cluster_centers_, atol=1e-6)
    assert guide["lists"][:, 0].tolist() == labels.label[:3].tolist()


def test_deduplication(follow, tmp_path):
    SAMPLE_DATA["shards"](tmp_path / "demo/shards", shard_rows=300)
    guide = follow("docs/deduplication.md")
    assert guide["duplicates"].id.tolist() == list(range(99, 3600, 100))
    assert (guide["duplicates"].duplicate_of == guide["duplicates"].id - 1).all()
    assert guide["frame"].keep.tolist() == guide["rows"].keep.tolist()


@pytest.fixture
def corpus(follow, tmp_path):
    SAMPLE_DATA["corpus"](tmp_path / "demo/corpus", n_rows=3000)


def read(path):
    return pd.read_parquet(f"demo/{path}").astype({"lang": str}).set_index("id")


def assert_is_curated(dataset):
    """Near copies have the same text, and the benchmark has that of the rows which leaked."""
    crawl, benchmark = read("corpus/crawl"), pd.read_parquet("demo/corpus/benchmark.parquet")
    assert (len(dataset), dataset.text.is_unique, crawl.text.is_unique) == (1200, True, False)
    assert not dataset.text.isin(benchmark.text).any()
    assert dataset.quality.tolist() == crawl.groupby("text").quality.max()[dataset.text].tolist()
    pd.testing.assert_frame_equal(dataset[crawl.columns], crawl.loc[dataset.index])
    labels = pd.read_parquet("demo/curation/topics/labels.parquet").set_index("id")
    assert (labels.label >= 0).sum() == crawl.text.nunique() - len(benchmark)
    pd.testing.assert_frame_equal(
        dataset[["label", "distance"]], labels.loc[dataset.index, ["label", "distance"]]
    )
    level = pd.read_parquet("demo/curation/topics/clusters.parquet").level_1
    taken, offered = (level[each.label[each.label >= 0]].value_counts() for each in (dataset, labels))
    assert (taken >= np.minimum(offered, 200)[taken.index]).all()


def test_curation(follow, corpus):
    guide = follow("docs/curation.md")
    dataset = read("curation/dataset/rows.parquet")
    assert_is_curated(dataset)
    assert (guide["record"]["exported_rows"], len(guide["dataset"])) == (1200, 1200)
    assert sorted(path.name for path in Path("demo/curation/dataset/rows.parquet").iterdir())[0] == "lang=de"

    later, added = read("corpus/later"), read("curation/addition/rows.parquet")
    assert later.text.isin(dataset.text).any()
    assert sorted(added.text) == sorted(set(later.text) - set(dataset.text))


def test_curation_from_python_on_the_current_client(corpus, client):
    assert daskkm.run("pipelines/curation.yaml") == record("demo/curation/dataset")
    assert_is_curated(read("curation/dataset/rows.parquet"))
    assert len(record("demo/curation/topics")["workers"]) == 2
