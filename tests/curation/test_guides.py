"""The commands and snippets of the two embedding guides, as they are written."""

import re
import runpy
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest

from tests.product.commands import ROOT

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


@pytest.mark.slow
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
    assert guide["duplicates"].id.tolist() == guide["at_0_99"].id.tolist() == list(range(99, 3600, 100))
    assert (guide["duplicates"].duplicate_of == guide["duplicates"].id - 1).all()
    assert guide["frame"].keep.tolist() == guide["rows"].keep.tolist()
    sample = pd.read_parquet("demo/sample/sample.parquet")
    assert (len(sample), sample.label.nunique()) == (2000, 200)
    assert not sample.id.isin(guide["duplicates"].id).any()
