"""Every pipeline and example, and the package as it is installed."""

import os
import re
import runpy
import shutil
import site
import sys
import venv
import zipfile

import ml_dtypes
import numpy as np
import pytest
import rioxarray
import xarray as xr
from PIL import Image
from safetensors.numpy import save_file

from tests import oracle
from tests.product.commands import RESULTS, ROOT, centers, labels, names_in, record, run_process, store

pytestmark = pytest.mark.slow

SAMPLE_DATA = runpy.run_path(str(ROOT / "pipelines/sample_data.py"))


@pytest.fixture
def pipeline(on_cluster, tmp_path):
    shutil.copytree(ROOT / "pipelines", tmp_path / "pipelines")
    return lambda name: on_cluster("run", f"pipelines/{name}.yaml").succeeded()


@pytest.fixture
def example(tmp_path):
    def run(name, *arguments):
        return run_process(
            sys.executable, ROOT / "examples" / f"{name}.py", *arguments, cwd=tmp_path
        ).succeeded()

    return run


def run_snippets(page):
    """Run a page's Python blocks in order, and return the names that they define."""
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(compile(block, page, "exec"), names)
    return names


def test_everything_shipped_has_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    for path in [*ROOT.glob("pipelines/*.yaml"), *ROOT.glob("examples/*.py")]:
        assert f"def test_{path.stem}(" in tests


def test_demo(pipeline, tmp_path):
    SAMPLE_DATA["photographs"](tmp_path / "demo/photographs.zarr")
    pipeline("demo")
    pixels = xr.open_zarr("demo/photographs.zarr", consolidated=False).pixels.values
    expected = oracle.assign(pixels.reshape(-1, 3), centers("demo/colours"))[0]
    np.testing.assert_array_equal(labels("demo/colours"), expected.reshape(427, 1280))


def test_the_readme_example(command, monkeypatch, client, tmp_path):
    monkeypatch.setattr("daskkm.start_cluster", lambda file: client.as_current())
    store(tmp_path / "embeddings.zarr", np.random.default_rng(0).standard_normal((3000, 4), np.float32))
    readme = run_snippets("README.md")
    assert len(np.unique(readme["labels"])) == 1024


@pytest.mark.filterwarnings("ignore:Use `@` matmul:PendingDeprecationWarning")  # from rioxarray
def test_land_cover(pipeline, tmp_path):
    SAMPLE_DATA["scene"](tmp_path / "demo/scene.tif", height=90, width=120)
    pipeline("land_cover")
    scene = rioxarray.open_rasterio("demo/scene.tif", masked=True).load()
    classes = rioxarray.open_rasterio("demo/land-cover/labels.tif", masked=True).squeeze(drop=True).fillna(-1)
    xr.testing.assert_equal(classes == -1, scene.isnull().any("band"))
    assert record("demo/land-cover")["omitted_rows"] == 30 * 31 // 2
    for label in range(5):  # each class is one kind of cover, whose noise is 70
        assert scene.where(classes == label).std(("y", "x")).max() < 80

    guide = run_snippets("docs/land-cover.md")
    np.testing.assert_array_equal(guide["model"].labels_, classes)
    means = [scene.where(classes == label).mean(("y", "x")) for label in range(5)]
    np.testing.assert_allclose(guide["spectra"], means, rtol=1e-4)


def test_local_cuda_cluster(example):
    assert "70000 rows in clusters of" in example("local_cuda_cluster", "--rows", 70_000, "-k", 8)


def test_image_cube(example, tmp_path):
    assert "{'y': 427, 'x': 640}" in example("image_cube", "-k", 5)
    assert len(Image.open(tmp_path / "clustered.png").getcolors()) == 5


def test_faiss_ivf(example):
    table = np.loadtxt(example("faiss_ivf", "--rows", 6000, "--lists", 64).splitlines(), skiprows=1)
    probes, recalls = table.T
    assert probes.tolist() == [1, 4, 16, 64]
    assert (recalls[:3] > 2.5 * probes[:3] / 64).all()  # what lists chosen by chance would find
    assert recalls[-1] > 0.999


def test_weight_codebooks(example, tmp_path):
    rng = np.random.default_rng(0)
    weights = {"bias": np.ones(9, np.float32), "steps": np.ones((99, 99), np.int64)}
    for dtype in (np.float16, np.float32, ml_dtypes.bfloat16):
        weights[dtype.__name__] = rng.standard_normal((100, 100)).astype(dtype)
    save_file(weights, tmp_path / "model.safetensors")
    lines = example("weight_codebooks", "model.safetensors", "--bits", 4, 8).splitlines()[1:]
    errors = {(int(bits), method): float(error) for bits, method, error, _, _ in map(str.split, lines)}
    assert errors[4, "kmeans"] == pytest.approx(0.0975, rel=0.08)  # the best 16 levels for a normal variable
    assert errors[4, "kmeans"] < errors[4, "rounding"]
    assert errors[8, "kmeans"] < errors[8, "rounding"] < 0.01


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_a_built_wheel_runs_outside_the_checkout(tmp_path, data):
    built = run_process(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT)
    assert built.status == 0, built.err
    (wheel,) = tmp_path.glob("*.whl")
    sources = [
        path for path in (ROOT / "daskkm").rglob("*") if path.suffix in (".py", ".cu", ".cuh", ".jinja")
    ]
    assert any(path.suffix == ".cu" for path in sources)
    assert {path.relative_to(ROOT).as_posix() for path in sources} <= set(zipfile.ZipFile(wheel).namelist())

    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    installed = run_process(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel
    )
    assert installed.status == 0, installed.err
    # Lend it the dependencies. A folder named this way brings no editable install along.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))

    outside = {
        "cwd": tmp_path,
        "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
    }
    assert str(packages) in run_process(python, "-c", "import daskkm; print(daskkm)", **outside).succeeded()
    run_process(
        tmp_path / "env/bin/daskkm", "fit", data, "-k", 4, "-o", "out", "--workers", 1, **outside
    ).succeeded()
    assert names_in(tmp_path / "out") == RESULTS
