"""A cluster that daskkm starts admits only its own client, and its key is private and short-lived."""

import json
import multiprocessing
import os
import signal
import stat
import subprocess
import sys
import time
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import dask
import numpy as np
import psutil
import pytest
from distributed import get_client

from daskkm import start_cluster
from daskkm.cluster.certificates import temporary_security
from daskkm.errors import InputError
from tests import stand_ins
from tests.certificates import environment_for
from tests.engine.helpers import until
from tests.product.commands import COMMAND, run_process
from tests.stand_ins.slurm import RUN_HERE, sbatch  # noqa: F401

pytestmark = pytest.mark.slow

LOCAL = {"kind": "local", "workers": 1, "threads": 1}
SLURM = {"host": "127.0.0.1", "memory_limit": "1GB"}
ONE_CPU = {"gpus_per_job": 0, "cores_per_worker": 1}

# Asks each address who it is. It trusts any server, so that a refusal can only be the server's.
VISITOR = """
import asyncio, json, ssl, sys
from distributed import Security
from distributed.core import rpc
from daskkm.cluster.certificates import temporary_security

async def is_admitted(address, context):
    if context is None:
        address = address.replace("tls://", "tcp://")
    else:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    try:
        async with rpc(address, connection_args={"ssl_context": context}, timeout=1.5) as server:
            return "type" in await server.identity()
    except OSError:
        return False

async def visit(contexts):
    return await asyncio.gather(*(
        asyncio.gather(*(is_admitted(address, context) for address in sys.argv[1:])) for context in contexts
    ))

with temporary_security() as other:
    contexts = {
        "no TLS": None,
        "no certificate": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        "another cluster's": other.get_connection_args("client")["ssl_context"],
        "the cluster's": Security().get_connection_args("client")["ssl_context"],
    }
print(json.dumps(dict(zip(contexts, asyncio.run(visit(contexts.values()))))))
"""


def status_of(port, path):
    with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status


def check_admits_only_its_own(client):
    info = client.scheduler_info(n_workers=-1)
    address, worker = next(iter(info["workers"].items()))
    addresses = info["address"], address, worker["nanny"]
    outcome = run_process(sys.executable, "-c", VISITOR, *addresses, env=os.environ | environment_for(client))
    assert json.loads(outcome.out or "null") == {
        "no TLS": [False] * 3,
        "no certificate": [False] * 3,
        "another cluster's": [False] * 3,
        "the cluster's": [True] * 3,
    }, outcome.err
    for server in (info, worker):
        for path in ("/health", "/metrics", "/info/main/logs.html", "/json/identity.json", "/api/v1"):
            assert status_of(server["services"]["dashboard"], path) == 404
    assert client.submit(abs, -1).result() == 1


def check_key_is_private(client):
    key = Path(client.security.tls_worker_key)
    assert stat.S_IMODE(key.parent.stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in key.parent.iterdir()} == {0o600}
    secret = key.read_text().splitlines()[1]
    for worker in map(psutil.Process, client.run(os.getpid).values()):
        assert secret not in repr([(each.cmdline(), each.environ()) for each in (worker, worker.parent())])
    return secret


def test_a_local_cluster_turns_other_processes_away(client):
    check_admits_only_its_own(client)
    check_key_is_private(client)


def test_it_listens_on_no_other_ports(client):
    info = client.scheduler_info(n_workers=-1)
    for address, pid in client.run(os.getpid).items():
        ports = {each.laddr.port for each in psutil.Process(pid).net_connections() if each.status == "LISTEN"}
        assert ports == {int(address.rpartition(":")[2]), info["workers"][address]["services"]["dashboard"]}


def test_the_command_says_why_it_is_not_admitted(client):
    run_process(*COMMAND, "doctor", "--scheduler", client.scheduler.address).refused(
        "admits only the process"
    )


def test_workers_reach_each_other_and_the_scheduler(client):
    first, second, _ = client.nthreads()
    ones = client.submit(np.ones, 2**22, workers=[first])
    assert client.submit(np.sum, ones, workers=[second]).result() == 2**22
    assert client.submit(lambda: len(get_client().nthreads())).result() == 3


def test_workers_are_restarted_added_and_adapted():
    with start_cluster(LOCAL) as client:
        (killed,) = client.run(os.getpid).values()
        os.kill(killed, signal.SIGKILL)
        assert client.submit(os.getpid, pure=False).result(60) != killed
        client.cluster.scale(2)
        client.wait_for_workers(2, timeout=60)
        check_admits_only_its_own(client)
        client.cluster.adapt(minimum=0, maximum=1, interval="100ms")
        until(lambda: not client.nthreads())
        assert client.submit(abs, -1).result(60) == 1
    assert not Path(client.security.tls_worker_key).parent.exists()


def test_a_dashboard_only_shows_and_a_sites_settings_open_nothing():
    site = {
        "distributed.scheduler.http.routes": ["distributed.http.scheduler.api", "distributed.http.proxy"],
        "distributed.comm.require-encryption": False,
        "distributed.comm.tls.ciphers": "ECDHE-RSA-AES128-GCM-SHA256",
        "distributed.comm.tls.max-version": 1.2,
    }
    with dask.config.set(site), start_cluster(LOCAL | {"dashboard": 0}) as client:
        assert client.scheduler.address.startswith("tls://")
        port = client.scheduler_info()["services"]["dashboard"]
        assert status_of(port, "/info/main/workers.html") == 200
        assert status_of(port, "/api/v1") == 404


def test_a_cluster_of_gpu_workers_turns_other_processes_away():
    script = (
        "from tests.engine.test_certificates import *\n"
        "with start_cluster({'kind': 'local-cuda'}) as client: check_admits_only_its_own(client)"
    )
    path = os.pathsep.join(map(str, [stand_ins.PACKAGES, stand_ins.PACKAGES.parents[2]]))
    environment = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "0"}
    outcome = run_process(sys.executable, "-c", script, env=environment)
    assert outcome.status == 0, outcome.err


@pytest.mark.parametrize("network", [{}, {"host": None, "interface": "lo"}])
def test_slurm_jobs_read_the_key_from_a_shared_folder(sbatch, tmp_path, network):  # noqa: F811
    sbatch(f'cp "$1" {tmp_path}/job.sh\n{RUN_HERE}')
    shared = tmp_path / "it's $(echo no) 100%"
    with start_cluster(SLURM | network | {"slurm": ONE_CPU | {"key_directory": str(shared)}}) as client:
        assert Path(client.security.tls_worker_key).parents[1] == shared
        assert check_key_is_private(client) not in (tmp_path / "job.sh").read_text()
        check_admits_only_its_own(client)
        client.cluster.scale(2)
        client.wait_for_workers(2, timeout=60)
    assert not any(shared.iterdir())


@pytest.mark.parametrize("site", [None, "site"])
def test_the_key_is_at_home_or_where_the_site_says_until_the_start_fails(sbatch, tmp_path, site):  # noqa: F811
    sbatch(f"ls {tmp_path}/{site or ''}/.daskkm-keys-* >&2; exit 1")
    with (
        dask.config.set({"jobqueue.slurm.shared-temp-directory": site and f"~/{site}"}),
        pytest.raises(InputError, match=r"refused the job: key\.pem"),
        start_cluster(SLURM | {"slurm": ONE_CPU}),
    ):
        pass
    assert not list(tmp_path.rglob(".daskkm-keys-*"))


def test_a_folder_that_cannot_hold_a_private_key_is_refused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with (
        pytest.raises(InputError, match="cannot write the cluster's key"),
        temporary_security(tmp_path / "file"),
    ):
        pass
    mkdir = os.mkdir  # as on a file system without permissions
    monkeypatch.setattr(os, "mkdir", lambda path, mode: mkdir(path) or os.chmod(path, 0o755))
    with pytest.raises(InputError, match="cannot be private"), temporary_security(tmp_path):
        pass
    assert os.listdir(tmp_path) == ["file"]


@pytest.mark.parametrize(
    ("program", "number", "status"),
    [("script", signal.SIGTERM, -15), ("script", signal.SIGHUP, -1), ("command", signal.SIGTERM, 1)],
)
def test_a_signal_removes_the_key(tmp_path, program, number, status):
    script = (
        "import signal, time, daskkm\n"
        "signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"
        f"with daskkm.start_cluster({LOCAL}): print(flush=True); time.sleep(300)"
    )
    np.save(tmp_path / "rows.npy", np.random.default_rng(0).random((50_000, 8)))
    fit = [*COMMAND, "fit", tmp_path / "rows.npy", "-k", "999", "--workers", "1", "-o", tmp_path / "out"]
    arguments = [sys.executable, "-c", script] if program == "script" else fit
    environment = os.environ | {"TMPDIR": str(tmp_path), "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, env=environment) as process:
        process.stdout.readline()
        keys = list(tmp_path.glob(".daskkm-keys-*/key.pem"))
        process.send_signal(number)
        assert process.wait(120) == status
    assert len(keys) == 1
    assert not keys[0].parent.exists()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_ending_a_forked_child_leaves_the_key():
    before, context = signal.getsignal(signal.SIGTERM), multiprocessing.get_context("fork")
    with temporary_security() as security:
        running = context.Event()
        child = context.Process(target=lambda: running.set() or time.sleep(60))
        child.start()
        running.wait(30)
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM
        assert os.path.exists(security.tls_worker_key)
    assert signal.getsignal(signal.SIGTERM) is before
