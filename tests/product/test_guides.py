"""The guides that use commands alone, run as they are printed."""

import html
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pandas as pd

from tests.product.commands import ROOT, labels


def follow(page, command):
    Path("demo").mkdir()
    for block in re.findall(r"```sh\n(.*?)\n```", (ROOT / "docs" / page).read_text(), re.DOTALL):
        program, *arguments = shlex.split(block.replace("\\\n", ""))
        if program == "python":
            script, kind, path = arguments
            runpy.run_path(str(ROOT / script))[kind](path)
        else:
            command(*arguments).succeeded()


def test_segments(command):
    follow("segments.md", command)
    assert pd.read_parquet("demo/choose-k/sweep.parquet").set_index("k")["silhouette"].idxmax() == 4
    customers, written = (
        pd.read_parquet(f"demo/{name}.parquet") for name in ("customers", "segments/labels")
    )
    joined = customers.merge(written, left_on=["customer", "country"], right_on=["id", "country"])
    assert len(joined) == len(customers)
    assert joined["label"].eq(-1).equals(joined["basket_value"].isna())

    marks = {"orders_a_year": 40, "basket_value": 220, "discount_share": 0.7, "days_since_order": 320}
    clusters = pd.read_parquet("demo/segments/clusters.parquet")[list(marks)]
    np.testing.assert_allclose(clusters, joined.groupby("label")[list(marks)].mean().loc[0:], rtol=1e-6)
    np.testing.assert_allclose(clusters.max(), list(marks.values()), rtol=0.03)
    assert sorted(clusters.idxmax()) == [0, 1, 2, 3]
    assert all(name in Path("demo/segments/report.html").read_text() for name in marks)
    np.testing.assert_array_equal(labels("demo/next-month"), written["label"])


def test_topics(command):
    follow("topics.md", command)
    written = pd.read_parquet("demo/topics/labels.parquet")
    assert list(written) == ["id", "label", "distance", "top_labels", "top_distances", "text"]
    page = html.unescape(Path("demo/topics/report.html").read_text())
    typical = written.loc[written.groupby("label")["distance"].idxmin(), "text"]
    assert len(typical) == 16
    assert all(" ".join(text.split())[:40] in page for text in typical)
    # The topics are real: most of a topic's functions come from one of SciPy's three modules.
    modules = pd.crosstab(written["label"], written["id"].str.split(".").str[1])
    assert modules.max(axis=1).sum() > 0.7 * len(written) > modules.sum().max()
