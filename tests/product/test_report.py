import base64
import io
import math
import re
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from daskkm import open_data
from daskkm.fitting import label, open_engine_for
from daskkm.outputs.model import bare_model
from daskkm.report import charts, clusters, maps, sample
from daskkm.report.document import Figure, LinePlot, Listing, render_page
from daskkm.report.run import render_run
from tests.product.commands import labels, record

pytestmark = pytest.mark.slow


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


def report(dataset, model, **fields):
    """The page of a prediction, made as the command makes it."""
    columns = dataset.row_columns
    with open_engine_for(dataset, model, client=None) as engine:
        labelling = label(
            engine,
            dataset,
            model,
            open_writer=lambda: (lambda start, labels, _: columns.read(start, start + len(labels)), None),
            observer=sample.Sampler.for_dataset(dataset, engine.shape),
            nan_policy="omit",
        )
    described = {"description": dataset.description, "rows": engine.shape[0]}
    run = {"command": "predict", "input": described, "parameters": {}} | fields
    return render_run(run, model, labelling, dataset)


def words(html):
    return " ".join(Page(html.partition("</style>")[2].replace("<", " <")).text.split())


def pixels_of(page):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(page.all("img")[0]["src"].partition(",")[2]))))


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
    pixels = pixels_of(page)
    expected = labels("out")[0, ::2, ::2]
    np.testing.assert_array_equal(pixels[..., 3] == 0, expected == -1)
    np.testing.assert_array_equal(pixels[expected >= 0][:, :3], charts.PALETTE[expected[expected >= 0]])


@given(st.lists(st.sampled_from([1, 2, 5, 40, 800]), min_size=2, max_size=4), st.integers(50, 10**6))
def test_any_blocks_cover_the_map_once(shape, block_rows):
    grid = maps.MapGrid(tuple("abcd"[: len(shape)]), tuple(shape))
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
    assert len(found) <= maps.MAP_SIDE**2


def test_a_centre_outside_the_sample_is_drawn_inside_the_picture():
    _, rings = charts.scatter_chart(np.eye(3), np.zeros(3, int), np.full((1, 3), 50.0), ["#000000"])
    ((x, y),) = rings
    assert 0 < x < charts.WIDTH
    assert 0 < y < charts.SCATTER_HEIGHT


def test_the_sample_is_bounded():
    assert len(sample.Sampler.for_table((10**12, 8), None).positions) == sample.MAX_ROWS
    assert len(sample.Sampler.for_table((10**12, 4096), None).positions) * 4096 <= sample.MAX_VALUES


NOISE = np.random.default_rng(0).standard_normal((4000, 16))


@pytest.mark.parametrize(
    ("rows", "n_clusters", "inertias"),
    [
        (NOISE, 100_000, [1.0]),
        (NOISE[:300, :4], 5000, 1e12 + 1 / np.arange(1, 2000)),
        (NOISE[:1, :1], 1, [0.0]),
        (np.ones((50, 3)), 13, [0.0, 0.0]),
        (NOISE[:, :1] * 1e-150, 200, [3e-300, 1e-300]),
        (NOISE[:, :2] * 1e150, 3, [3e300, 1e300]),
        (NOISE * np.nan, 2, []),
    ],
)
def test_any_result_gives_a_small_page_with_finite_geometry(rows, n_clusters, inertias):
    centers = np.nan_to_num(np.resize(rows, (n_clusters, rows.shape[1])))
    frame = pd.DataFrame(rows).add_prefix("f").assign(text=[f"{row} " * 999 for row in range(len(rows))])
    dataset = open_data(frame, columns=list(frame)[:-1], keep="text")
    html = report(dataset, bare_model(centers), history=[{"inertia": inertia} for inertia in inertias])
    assert len(html) < 500_000
    assert not re.search(r"\b(nan|inf)\b", html)
    assert len(Page(html).all("rect")) == min(n_clusters, charts.MAX_BARS)
    assert len(Page(html).all("article")) == min(n_clusters, clusters.MAX_SHOWN)


def test_a_table_gets_a_heat_map_of_all_features_in_its_own_units():
    frame = pd.DataFrame(np.repeat([[10.0], [30], [1000], [1000]], 24, axis=1)).add_prefix("month ")
    model = replace(
        bare_model(np.full((2, 24), [[-0.8], [9.0]])), offset=np.full(24, 100.0), scale=np.full(24, 100.0)
    )
    html = report(open_data(frame), model)
    assert " ".join(frame.columns) in words(html)
    assert f"0 2 50.0% {0.1 * 24**0.5:.4g}{' 20' * 24} 1 2 50.0% 0{' 1000' * 24}" in words(html)
    assert [cell["class"] for cell in Page(html).all("td") if "class" in cell] == ["h2"] * 24 + ["h6"] * 24
    assert [mark for mark in Page(html).all("g") if mark["class"] == "center"] == [{"class": "center"}] * 2


def test_embeddings_get_typical_rows_and_an_outlier_without_repeats():
    script = "<script>alert(1)</script>"
    texts = ["far", "copy", "copy", "Copy ", script, "third", "fourth", "alone"]
    vectors = np.outer([9, 0, 0, 1, 2, 3, 4, 100], np.ones(40))
    frame = pd.DataFrame({"id": [f"<i>{row}" for row in range(8)], "vector": list(vectors), "text": texts})
    html = report(open_data(frame, columns="vector", ids="id", keep="text"), bare_model(vectors[[1, 7]]))
    assert f"<i>1 text copy <i>4 text {script} <i>5 text third outlier <i>0 text far 1 1 row" in words(html)
    assert words(html).count("alone") == 1
    assert not Page(html).all("script") + Page(html).all("i") + Page(html).all("table")


def test_typical_rows_of_a_table_may_share_a_kept_value():
    frame = pd.DataFrame({"age": [1.0, 2, 3, 4], "country": "FR"})
    html = report(open_data(frame, keep="country"), bare_model(np.zeros((1, 1))))
    assert "0 country FR 1 country FR 2 country FR outlier 3 country FR" in words(html)


def test_long_text_leaves_room_for_the_other_kept_values():
    frame = pd.DataFrame({"vector": [np.ones(40)], "text": ["word " * 99], "year": [1999], "lang": ["de"]})
    html = report(open_data(frame, keep=["text", "year", "lang"]), bare_model(np.ones((1, 40))))
    assert re.search(r"text (word ){38}\w+… year 1999 lang de", words(html))


@pytest.mark.parametrize(("n_clusters", "leads"), [(100, False), (101, True)])
def test_the_sizes_of_many_clusters_come_before_the_examples(n_clusters, leads):
    rows = np.tile(NOISE[:300], 3)
    html = report(open_data(rows), bare_model(rows[:n_clusters]))
    assert (html.index("<h2>Cluster sizes") < html.index("<h2>Clusters")) == leads


@pytest.mark.parametrize("flags", [("fit", "-k", 2), ("sweep", "-k", "2,3", "--sample-size", 100)])
def test_a_table_s_features_have_their_mean_share_and_omissions(command, tmp_path, flags):
    frame = pd.DataFrame(NOISE[:600, :3] * [1, 30, 2] + [40, 500, 7], columns=["age", "income", "visits"])
    frame.loc[::20, "income"], frame.loc[::150, "visits"] = np.nan, -1
    frame.to_parquet("table.parquet")
    data = "--columns", "age,income,visits", "--nodata", -1, "--nan-policy", "omit"
    command(*flags, "table.parquet", *data, "-o", "out").succeeded()
    assert record("out")["omitted_by_feature"] == {"income": 30, "visits": 4}
    usable = frame.replace(-1, np.nan).dropna()
    means = [f"{mean:.4g}" for mean in usable.mean()]
    shares = [f"{share:.1%}" for share in usable.var() / usable.var().sum()]
    page = words((tmp_path / "out/report.html").read_text())
    assert "32 omitted, with no income, visits" in page
    assert "Here income has most of it" in page
    if flags[0] == "fit":
        assert (
            " ".join(["all rows", *means, "share of the variance", *shares, "omitted rows without it 0 30 4"])
            in page
        )
    else:
        assert f"income {means[1]} {shares[1]} 30 visits {means[2]} {shares[2]} 4" in page


def test_duplicates_are_shown_by_group_and_by_reference(command, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "daskkm.inputs.sources.shards.ShardSource.block_edges",
        lambda self, _: np.arange(0, self.shape[0] + 1, 10),
    )
    monkeypatch.setattr("daskkm.curation.duplicates.results._MATCHES_IN_A_TASK", 11)
    kinds = np.random.default_rng(0).permutation([0] * 30 + [1] * 12 + [2] * 8 + list(range(3, 13)))
    table = {"id": [f"doc-{row}" for row in range(60)], "vector": list(np.eye(30)[kinds])}
    pd.DataFrame(table | {"text": [f"<b>kind {kind}" for kind in kinds]}).to_parquet("docs.parquet")
    pd.DataFrame({"vector": list(np.eye(30)[[*range(20, 29), 1]]), "text": "old"}).to_parquet("old.parquet")
    flags = "--threshold", 0.9, "--against", "old.parquet", "--keep", "text"
    command("dedup", "docs.parquet", *flags, "-o", "out").succeeded()
    html = (tmp_path / "out/report.html").read_text()
    (a, b), (c, _), (d, e) = (np.flatnonzero(kinds == kind)[:2] for kind in range(3))
    assert (
        f"29 doc-{a} <b>kind 0 such as doc-{b} <b>kind 0 12 9 of reference 0 old such as doc-{c} <b>kind 1 "
        f"7 doc-{d} <b>kind 2 such as doc-{e} <b>kind 2 Example pairs"
    ) in words(html)
    assert "reference 0: old.parquet 12 20.00% the input itself 36 60.00%" in words(html)
    assert not Page(html).all("b")


def test_wide_sparse_rows_get_their_leading_features():
    rows = scipy.sparse.lil_array((300, 100_000), dtype=np.float32)
    rows[:, 5] = 9  # large in all centres, and so no help
    rows[:200, 77], rows[:200, 99_999], rows[200:, 12] = 1, 2, 1
    html = report(open_data(rows.tocsr()), bare_model(rows[[0, 299]].toarray()))
    assert re.search(r"0 200 rows [^x]* x99999, x77 0 1 100 rows [^x]* x12 200 ", words(html))
    assert len(html) < 100_000


def test_a_prediction_is_set_against_the_fit():
    model = bare_model(np.zeros((1, 1)))
    assert "Inertia a row" not in report(open_data([[3.0]]), model)
    html = report(open_data([[3.0], [-3.0]]), replace(model, sizes=np.array([10]), inertia=60.0))
    assert "Inertia a row 9 against 6 in the fit (+50.0%)" in words(html)


@pytest.mark.parametrize("order", [("time", "lat", "lon"), ("lon", "time", "lat")])
@pytest.mark.parametrize(("north", "east"), [(1, 1), (-1, 1), (1, -1)])
def test_north_is_up_however_the_cube_is_stored(order, north, east):
    coords = {"time": range(50), "lat": np.arange(-40, 41, 10)[::north], "lon": np.arange(0, 201, 10)[::east]}
    cube = xr.DataArray(np.zeros((50, 9, 21)), coords, dims=("time", "lat", "lon"))
    cube = cube + ((cube.lat >= 30) & (cube.lon >= 150))
    dataset = open_data(cube.transpose(*order).expand_dims("band", -1))
    html = report(dataset, bare_model(np.array([[0.0], [1.0]])))
    expected = np.zeros((9, 21), int)
    expected[:2, 15:] = 1
    np.testing.assert_array_equal(pixels_of(Page(html))[..., :3], charts.PALETTE[expected])
    assert all(tick in html for tick in ('top:5.6%">40<', 'top:50.0%">0<', 'left:97.6%">200<'))
    assert "0 93.7% 1 6.3%" in words(html)


@pytest.mark.parametrize(
    ("coords", "top"),
    [
        ({}, 0),
        ({"y": [0.5, 1.5]}, 0),
        ({"y": [4e6, 5e6]}, 1),
        ({"lat": (("y", "x"), [[1, 2, 3], [4, 5, 6]])}, 1),
    ],
)
def test_a_picture_is_turned_over_only_if_its_coordinates_run_northward(coords, top):
    cube = xr.DataArray(np.repeat([0.0, 1], 3).reshape(2, 3, 1), coords, dims=("y", "x", "band"))
    page = Page(report(open_data(cube), bare_model(np.array([[0.0], [1.0]]))))
    np.testing.assert_array_equal(pixels_of(page)[0, 0, :3], charts.PALETTE[top])


def test_any_command_can_have_a_page():
    panels = [
        LinePlot("Silhouette", "<b>", [2, 4, 8], [0.5, np.nan, 0.25], "k", marked=8),
        Listing("Pairs", "", ["<b>", "similarity"], [["<b>", 0.987654321], [None, 1]]),
    ]
    run = {"command": "sweep", "input": {"description": "<b>"}}
    html = render_page("<b>", run, [Figure("<b>", "<b>", "<b>")], panels)
    assert not Page(html).all("b")
    assert len(Page(html).all("polyline")[0]["points"].split()) == 2
    assert "<b> similarity <b> 0.987654 1" in words(html)


@given(st.lists(st.floats(0, 1e300), min_size=1, max_size=5))
def test_ticks_are_few_distinct_and_on_the_chart(values):
    ticks = charts.line_chart(values).y.ticks
    assert 2 <= len(ticks) <= 8
    assert len({text for _, text in ticks}) == len(ticks)
    assert all(charts.TOP <= at <= charts.BOTTOM for at, _ in ticks)
