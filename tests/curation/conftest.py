import pytest

from daskkm import start_cluster
from daskkm.cli import main
from daskkm.inputs.sources.shards import ShardSource
from tests.product.commands import Outcome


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


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Shards of a few thousand rows would otherwise be one block."""
    block_edges = ShardSource.block_edges
    monkeypatch.setattr(ShardSource, "block_edges", lambda self, target_rows: block_edges(self, 128))


@pytest.fixture
def small_buffers(monkeypatch):
    """Makes a few thousand rows need what billions do: many runs, merges, windows and tiles."""
    monkeypatch.setattr("daskkm.curation.stages.buffer_bytes_for", lambda client: 2**15)
    monkeypatch.setattr("daskkm.curation.runs.PAGE_BYTES", 2**11)
    monkeypatch.setattr("daskkm.curation.stages.PAGE_BYTES", 2**11)


@pytest.fixture
def client():
    """Not shared, since tests kill its workers, and since it would be the current client of later tests."""
    with start_cluster({"kind": "local", "workers": 2, "threads": 1, "memory_limit": "1GB"}) as client:
        yield client
