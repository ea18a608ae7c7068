import base64
import io
import math
import re
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from daskkm.outputs.model import Model
from daskkm.report import charts, sample
from daskkm.report.page import render_report
from tests.product.commands import labels, record


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def test_names_stay_text_and_nothing_is_fetched(on_cluster, tmp_path, rows):
    script, image = "<script>alert(1)</script>", "\"><img src=x onerror='alert(2)'>{{ 7 * 7 }}"
    pq.write_table(pa.table({script: rows[:, 0], image: rows[:, 1]}), "<b>[red]&amp;.parquet")
    out = on_cluster(
        "fit", "<b>[red]&amp;.parquet", "--columns", f"{script},{image}", "-k", 4, "-o", "out"
    ).succeeded()
    assert "<b>[red]&amp;.parquet" in out
    page = Page((tmp_path / "out/report.html").read_text())
    assert all(name in page.text for name in (script, image, "<b>[red]&amp;.parquet"))
    assert not page.all("script") + page.all("img") + page.all("b") + page.all("link")
    assert not [attributes for _, attributes in page.tags if {"src", "href"} & set(attributes)]
    assert all(title in page.text for title in ("Convergence", "Cluster sizes", "Projection", "transfer"))
    assert len(page.all("rect")) == 4
    by_size = np.argsort(-np.bincount(labels("out")), kind="stable")
    assert " ".join(map(str, by_size)) + " cluster" in " ".join(page.text.split())
    assert len(page.all("polyline")[0]["points"].split()) == record("out")["n_iter"]


def test_the_label_map_shows_the_labels(on_cluster, tmp_path):
    values = np.random.default_rng(0).choice([0.0, 10.0, 20.0, np.nan], (2, 30, 1000, 1))
    cube = xr.DataArray(values, dims=("time", "lat", "lon", "band"), name="cube")
    cube.chunk(time=1, lat=7).to_zarr("cube.zarr", consolidated=False)
    on_cluster("fit", "cube.zarr", "-k", 3, "-o", "out", "--nan-policy", "omit").succeeded()
    page = Page((tmp_path / "out/report.html").read_text())
    assert "lat down, lon across, at the first time, one pixel in 2" in page.text
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(page.all("img")[0]["src"].partition(",")[2]))))
    expected = labels("out")[0, ::2, ::2]
    np.testing.assert_array_equal(pixels[..., 3] == 0, expected == -1)
    np.testing.assert_array_equal(pixels[expected >= 0][:, :3], charts.PALETTE[expected[expected >= 0]])


@given(st.lists(st.sampled_from([1, 2, 5, 40, 800]), min_size=2, max_size=4), st.integers(50, 10**6))
def test_any_blocks_cover_the_map_once(shape, block_rows):
    grid = sample.MapGrid(tuple("abcd"[: len(shape)]), tuple(shape))
    lines, columns = map(grid.offsets, grid.axes)
    size = math.prod(shape)
    block_rows = max(block_rows, size // 50)
    found = np.concatenate(
        [grid.positions(start, start + block_rows) for start in range(0, size, block_rows)]
    )
    np.testing.assert_array_equal(found, np.add.outer(lines, columns).ravel())
    index = np.unravel_index(found, shape)
    assert all(
        (at % grid.step == 0).all() if axis in grid.axes else not at.any() for axis, at in enumerate(index)
    )
    assert len(found) <= sample.MAP_SIDE**2


def test_a_centre_outside_the_sample_is_drawn_inside_the_picture():
    _, rings = charts.scatter_chart(np.eye(3), np.zeros(3, int), np.full((1, 3), 50.0), ["#000000"])
    ((x, y, _),) = rings
    assert 0 < x < charts.WIDTH
    assert 0 < y < charts.SCATTER_HEIGHT


def test_the_sample_is_bounded():
    assert len(sample.Sampler.for_table((10**12, 8), None).positions) == sample.MAX_ROWS
    assert len(sample.Sampler.for_table((10**12, 4096), None).positions) * 4096 <= sample.MAX_VALUES


@pytest.fixture
def page_for(on_cluster, data):
    on_cluster("fit", data, "-k", 2, "-o", "out").succeeded()

    def render(rows, n_clusters, inertias):
        centers = np.resize(rows, (n_clusters, rows.shape[1]))
        sizes = np.arange(n_clusters) * 2**20
        run = record("out") | {"history": [{"inertia": inertia} for inertia in inertias]}
        picked = sample.Sample(rows, np.arange(len(rows)) % n_clusters, np.empty(0, int))
        return render_report(run, Model(centers, sizes, 0.0, True, [], run["parameters"]), sizes, picked)

    return render


def test_any_result_gives_a_small_page_with_finite_geometry(page_for):
    noise = np.random.default_rng(0).standard_normal((4000, 16))
    for case in [
        (noise, 100_000, 1e12 + 1 / np.arange(1, 2000)),
        (noise[:1, :1], 1, [0.0]),
        (np.ones((50, 3)), 13, [0.0, 0.0]),
        (noise[:, :1] * 1e-150, 200, [3e-300, 1e-300]),
        (noise[:, :2] * 1e150, 3, [3e300, 1e300]),
        (noise[:0], 2, []),
    ]:
        html = page_for(*case)
        assert len(html) < 500_000
        assert not re.search(r"\b(nan|inf)\b", html)
        assert len(Page(html).all("rect")) == min(case[1], charts.MAX_BARS)


@given(st.lists(st.floats(0, 1e300), min_size=1, max_size=5))
def test_ticks_are_few_distinct_and_on_the_chart(values):
    ticks = charts.line_chart(values).y.ticks
    assert 2 <= len(ticks) <= 8
    assert len({text for _, text in ticks}) == len(ticks)
    assert all(charts.TOP <= at <= charts.BOTTOM for at, _ in ticks)
