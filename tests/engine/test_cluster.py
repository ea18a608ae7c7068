import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import dask
import psutil
import pytest
from dask_jobqueue.slurm import SLURMJob
from distributed import Security

from daskkm.cluster import (
    ClusterConfig,
    describe_cluster,
    load_cluster_config,
    start_cluster,
)
from daskkm.cluster.slurm import slurm_job_options
from daskkm.config import SlurmConfig
from daskkm.engine import current_client
from daskkm.errors import ClusterError, InputError
from tests.engine.helpers import until
from tests.stand_ins.slurm import RUN_HERE, sbatch  # noqa: F401

SHIPPED = Path(__file__).parents[2] / "cluster.yaml"
RELEASED = Path(__file__).parents[1] / "released/v1"
SLURM = {"kind": "slurm", "host": "127.0.0.1", "memory_limit": "16GiB"}


def load(tmp_path, content):
    path = tmp_path / "cluster.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_cluster_config(path)


def test_the_shipped_file_is_valid_and_explains_every_key():
    assert load_cluster_config(SHIPPED) == load_cluster_config(None)
    explained = set(re.findall(r"^(?:# +)?(\w+):", SHIPPED.read_text(), re.MULTILINE))
    assert explained >= {*ClusterConfig.model_fields, *SlurmConfig.model_fields}


@pytest.mark.parametrize(
    "content",
    [
        "kind: local\nworkers: 2\nmemory_limit: 2GB\n",
        "\ufeffkind: local\r\nworkers: '2'\r\nmemory_limit: \"2 gb\"\r\n",
        "kind: local\nworkers: 02\nmemory_limit: 2e9\nthreads:\n",
        "kind: local\nworkers: 2\nmemory_limit: 2_000_000_000\n",
        "kind: local\r\nworkers: 2\r\nmemory_limit: 2000MB\r\n".encode("utf-16"),
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    assert load(tmp_path, content) == ClusterConfig(kind="local", workers=2, memory_limit=2 * 10**9)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("wrokers: 2", "unknown key 'wrokers'; the nearest valid one is 'workers'"),
        ("memory-limit: 2GB", "nearest valid one is 'memory_limit'"),
        ("slurm: {partiton: gpu}", "'slurm.partiton'; the nearest valid one is 'partition'"),
        ("7: 2", "unknown key '7'"),
        ("workers: 0", "workers: should be greater than or equal to 1"),
        ("workers: yes", "workers: must be a number"),
        ("workers: 1\nworkers: 2", "line 2 .* 'workers' is given twice"),
        ("memory_limit: lots", "memory_limit: 'lots' is not a size"),
        ("memory_limit: GB", "is not a size"),
        ("memory_limit: 8", "8 bytes"),
        ("kind: locl", "kind: should be .*'local'"),
        ("kind: local\nrmm_pool_size: 1GB", "rmm_pool_size has no meaning"),
        ("address: tcp://127.0.0.1:1\nworkers: 2", "workers has no meaning"),
        ("kind: scheduler", "address or scheduler_file"),
        ("kind: slurm\nmemory_limit: 8GB", "host or interface"),
        ("slurm: {account: 'a b'}", "slurm.account"),
        ('slurm: {directives: ["--qos=a\\necho b"]}', "one line"),
        ("- local", "key: value"),
        ("kind: [local", "not valid YAML"),
        ("kind: !!python/name:os.getcwd", "not valid YAML"),
        (b"# caf\xe9\nkind: local", "UTF-8"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, content, words):
    with pytest.raises(InputError, match=words) as caught:
        load(tmp_path, content)
    assert "cluster.yaml" in str(caught.value)
    assert "\n" not in str(caught.value)


def aliases(first, following):
    return "\n".join([f"a0: &a0 {first}", *(f"a{i + 1}: &a{i + 1} {following(f'*a{i}')}" for i in range(40))])


TOO_LARGE = {
    "nested aliases": (aliases("[x]", lambda last: f"[{', '.join([last] * 9)}]"), "100,000 values"),
    "nested merges": (aliases("{x: 1}", lambda last: f"{{<<: [{', '.join([last] * 9)}]}}"), "100,000 values"),
    "a chain of aliases": (aliases("[x]", lambda last: f"[{last}]"), "20 levels"),
    "an alias within itself": ("devices: &a [*a]", "20 levels"),
    "many keys": ("".join(f"key{i}: 1\n" for i in range(20_000)), "1,000 keys"),
    "deep lists": ("workers: " + "[" * 5000 + "]" * 5000, "20 levels"),
    "deep sections": ("".join(f"{' ' * i}a:\n" for i in range(1000)), "20 levels"),
    "data in place of settings": ("# 1,2,3\n" * 1_100_000, "8,000,000 bytes"),
}


@pytest.mark.parametrize("case", TOO_LARGE)
def test_a_file_past_a_limit_is_refused_before_it_is_built(tmp_path, monkeypatch, case):
    content, limit = TOO_LARGE[case]
    monkeypatch.setattr("yaml.SafeLoader.construct_document", lambda *_: pytest.fail("it was built"))
    with pytest.raises(InputError, match=rf"cluster\.yaml.* too large.* more than {limit}"):
        load(tmp_path, content)


def test_ordinary_aliases_and_merges_work(tmp_path):
    content = "host: node1\nmemory_limit: 8GB\nslurm: {<<: {partition: &team gpu}, account: *team}"
    assert load(tmp_path, content).slurm == SlurmConfig(partition="gpu", account="gpu")


def test_files_of_the_first_release_mean_what_they_did():
    assert load_cluster_config(RELEASED / "cluster.yaml") == load_cluster_config(None)
    settings = load_cluster_config(RELEASED / "cluster-slurm.yaml").model_dump(mode="json", exclude_none=True)
    assert settings == json.loads((RELEASED / "cluster-slurm.json").read_text())


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"cannot read .*absent\.yaml"):
        load_cluster_config(tmp_path / "absent.yaml")


def test_paths_are_relative_to_the_file_and_a_walltime_is_not_a_number(tmp_path):
    config = load(
        tmp_path, "interface: ib0\nmemory_limit: 8GB\nslurm: {walltime: 4:00:00, log_directory: logs}"
    )
    assert (config.kind, config.slurm.walltime) == ("slurm", "4:00:00")
    assert config.slurm.log_directory == str(tmp_path / "logs")


def test_started_clusters_listen_on_loopback_only_and_leave_malloc_alone(client):
    pids = [os.getpid(), *client.run(os.getpid).values()]
    sockets = [
        each for pid in pids for each in psutil.Process(pid).net_connections() if each.status == "LISTEN"
    ]
    assert len(sockets) >= 2 + 3 * 3
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    assert set(client.run(os.getenv, "MALLOC_TRIM_THRESHOLD_").values()) == {None}
    assert client.cluster.scheduler.worker_ttl == 60
    assert dask.config.get("distributed.deploy.lost-worker-timeout") == "10m"
    assert describe_cluster(client).startswith("3 CPU workers (LocalCluster at tls://127.0.0.1:")


def test_an_existing_scheduler_is_used_and_left_running(client):
    with start_cluster({"address": client.scheduler.address}) as second:
        assert second.submit(abs, -3).result() == 3
        assert describe_cluster(second).startswith("3 workers (existing scheduler")
    assert client.submit(abs, -4).result() == 4


def test_a_scheduler_that_is_not_there(monkeypatch):
    monkeypatch.setattr("daskkm.cluster._CONNECT_SECONDS", 0.5)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        config = {"address": f"tcp://127.0.0.1:{unused.getsockname()[1]}"}
        before = current_client()
        with pytest.raises(InputError, match="no Dask scheduler answers"), start_cluster(config):
            pass
    assert current_client() is before


@pytest.mark.parametrize("key", ["address", "scheduler_file"])
def test_tls_without_certificates_is_refused(tmp_path, key):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address, file = f"tls://127.0.0.1:{unused.getsockname()[1]}", tmp_path / "scheduler.json"
        file.write_text(json.dumps({"address": address}))
        config, before = {key: address if key == "address" else str(file)}, current_client()
        threads = set(threading.enumerate())
        with (
            pytest.raises(InputError, match=r"no certificates.*distributed\.comm\.tls"),
            start_cluster(config),
        ):
            pass
    assert current_client() is before
    assert "IO loop" not in [thread.name for thread in set(threading.enumerate()) - threads]


def test_gpu_workers_need_a_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(InputError, match="GPU workers need"), start_cluster({"kind": "local-cuda"}):
        pass


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_ctrl_c_closes_its_workers_quietly(tmp_path):
    """Nor does the workers' environment stay in it, but for the mark by which Dask titles its children."""
    script = tmp_path / "script.py"
    script.write_text(
        textwrap.dedent("""
        import os, time
        from daskkm import start_cluster
        import distributed

        before = dict(os.environ)
        with start_cluster({"kind": "local", "workers": 1}) as client:
            try:
                print(*client.run(os.getpid).values(), flush=True)
                time.sleep(300)
            except KeyboardInterrupt:
                time.sleep(0.5)
                print(*client.run(os.getpid).values())
        print(sorted({name for name, _ in before.items() ^ os.environ.items()} - {"__DASK_PARENT_PID"}))
        """)
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    restore_sigint = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731 (a background job ignores it)
    with subprocess.Popen(
        [sys.executable, script], start_new_session=True, preexec_fn=restore_sigint, **pipes
    ) as job:
        worker = job.stdout.readline().strip()
        os.killpg(job.pid, signal.SIGINT)
        assert job.communicate(timeout=120) == (f"{worker}\n[]\n", "")
    assert not psutil.pid_exists(int(worker))


def script_of(config):
    security = Security(tls_ca_file="ca.pem", tls_worker_cert="cert.pem", tls_worker_key="key.pem")
    options = slurm_job_options(load_cluster_config(config), security)
    return SLURMJob("tcp://127.0.0.1:8786", name="job-0", **options).job_script()


def test_a_slurm_job_runs_one_dask_cuda_worker_for_each_gpu():
    slurm = {
        "gpus_per_job": 4,
        "gpu_type": "h100",
        "partition": "gpu",
        "account": 1234,
        "walltime": "1-00:00:00",
    }
    extra = {"directives": ["--qos=high"], "prologue": ["module load cuda"]}
    lines = script_of({**SLURM, "rmm_pool_size": "20GB", "slurm": slurm | extra}).strip().splitlines()
    directives = {line.removeprefix("#SBATCH ") for line in lines if line.startswith("#SBATCH")}
    assert directives >= {"--gres=gpu:h100:4", "-p gpu", "-A 1234", "-t 1-00:00:00", "--qos=high"}
    assert directives >= {"--cpus-per-task=32", "--mem=64G"}
    assert "module load cuda" in lines[:-1]
    assert shlex.split(lines[-1])[:4] == [sys.executable, "-m", "dask_cuda.cli", "tcp://127.0.0.1:8786"]
    assert "--nthreads 1 --memory-limit 16.00GiB" in lines[-1]
    assert "--rmm-pool-size 20000000000 --set-rmm-allocator-for-libs cupy" in lines[-1]


@pytest.mark.parametrize(
    ("keys", "flags"),
    [
        ({}, ["--host"]),
        ({"host": None, "interface": "lo"}, ["--interface lo"]),
        ({"host": "0.0.0.0"}, ["--interface ib0"]),
    ],
)
def test_a_sites_interface_never_joins_the_files_own_choice(keys, flags):
    with dask.config.set({"jobqueue.slurm.interface": "ib0"}):
        assert re.findall(r"--host|--interface \w+", script_of(SLURM | keys)) == flags


def test_text_in_a_slurm_script_stays_text(tmp_path):
    awkward = str(tmp_path / "it's $(echo no); `é` 100%")
    python = tmp_path / "my python"
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    python.chmod(0o755)
    script = script_of(
        {**SLURM, "local_directory": awkward, "slurm": {"python": str(python), "log_directory": awkward}}
    )
    arguments = subprocess.run(
        ["bash", "-c", script], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert arguments[arguments.index("--local-directory") + 1] == awkward
    (output,) = (shlex.split(line)[1] for line in script.splitlines() if "--output" in line)
    assert output == f"--output={awkward}%/daskkm-%j.log"


@pytest.mark.slow
def test_the_slurm_script_brings_a_worker_that_ends_with_the_cluster(sbatch):  # noqa: F811
    sbatch(RUN_HERE)
    config = {**SLURM, "memory_limit": "1GB", "slurm": {"gpus_per_job": 0, "cores_per_worker": 1}}
    with dask.config.set({"jobqueue.slurm.interface": "lo"}), start_cluster(config) as client:
        (worker,) = map(psutil.Process, client.run(os.getpid).values())
        assert "MALLOC_TRIM_THRESHOLD_" not in worker.environ()
        assert {each.laddr.ip for each in worker.net_connections() if each.status == "LISTEN"} == {
            "127.0.0.1"
        }
    until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


def test_slurm_leaves_the_handler_of_ctrl_c(sbatch, monkeypatch):  # noqa: F811
    sbatch("exit 1")
    for name in ("dask_jobqueue", "dask_jobqueue.runner", "dask_jobqueue.slurm"):
        monkeypatch.delitem(sys.modules, name)
    before = signal.getsignal(signal.SIGINT)
    with pytest.raises(InputError), start_cluster(SLURM):
        pass
    assert signal.getsignal(signal.SIGINT) is before


def test_a_job_that_slurm_refuses_or_never_starts(sbatch):  # noqa: F811
    sbatch("echo 'sbatch: error: invalid partition specified: gpu' >&2; exit 1")
    with pytest.raises(InputError, match="invalid partition"), start_cluster(SLURM):
        pass
    sbatch('sleep 60 >/dev/null 2>&1 &\necho "Submitted batch job $!"')
    with (
        pytest.raises(ClusterError, match="within 1 s"),
        start_cluster({**SLURM, "slurm": {"queue_wait": "1s"}}),
    ):
        pass
