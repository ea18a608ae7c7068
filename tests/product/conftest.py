import numpy as np
import pytest

from daskkm import start_cluster
from daskkm.cli import main
from tests.product.commands import Outcome, store


@pytest.fixture
def client():
    """Not shared, since it would be the current client of later tests."""
    with start_cluster({"kind": "local", "workers": 2, "threads": 1, "memory_limit": "2GB"}) as client:
        yield client


@pytest.fixture
def command(capfd, tmp_path, monkeypatch):
    """Runs the command in this process, from an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capfd.readouterr()
        try:
            main(list(map(str, arguments)))
            status = 0
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capfd.readouterr())

    return run


@pytest.fixture
def on_cluster(command, client):
    """The same on two workers."""
    return lambda *arguments: command(*arguments, "--scheduler", client.scheduler.address)


@pytest.fixture
def rows():
    rng = np.random.default_rng(0)
    means = 8 * rng.standard_normal((4, 5))
    return (rng.choice(means, 3000) + rng.standard_normal((3000, 5))).astype(np.float32)


@pytest.fixture
def data(tmp_path, rows):
    return store(tmp_path / "data.zarr", rows)
