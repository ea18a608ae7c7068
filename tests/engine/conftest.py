import pytest
from distributed import Client

from daskkm.cluster import start_cluster


@pytest.fixture(scope="module")
def client():
    """Three worker processes, current for the whole module."""
    with start_cluster({"kind": "local", "workers": 3, "threads": 1, "memory_limit": "2GB"}) as client:
        yield client


@pytest.fixture
def threaded_client():
    """Makes clusters of workers within this process, which start at once."""
    clients = []

    def start(n_workers, threads=1):
        options = {
            "processes": False,
            "dashboard_address": "127.0.0.1:0",
            "host": "127.0.0.1",
            "protocol": "tcp",
        }
        clients.append(Client(n_workers=n_workers, threads_per_worker=threads, memory_limit=None, **options))
        return clients[-1]

    yield start
    for client in clients:
        client.close()
