import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daskkm.cli import cli
from daskkm.commands import COMMANDS, find_command, load_job
from daskkm.errors import InputError
from daskkm.job import FitJob, PredictJob, job_from_flags
from tests.product.commands import ROOT, centers, labels, record

CLEAN = """\
input: data.zarr
output: out
n_clusters: 1000
max_iter: 20
tol: 0.0001
sample_size: 1000000
columns: [a, b]
standardize: true
memory_limit: 2000000000
"""


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8", **flags):
        (tmp_path / "job.yaml").write_bytes(text.encode(encoding))
        return load_job(str(tmp_path / "job.yaml"), flags)[1]

    return load


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("input", "\ufeffinput"),
        ("1000\n", '"1000"\n'),
        ("1000\n", "1e3\n"),
        ("1000\n", "1_000\n"),
        ("20\n", "020\n"),
        ("0.0001", "1e-4"),
        ("0.0001", "'1E-4'"),
        ("size: 1000000", "size: 1e6"),
        ("size: 1000000", "size: 1.0e+6"),
        ("2000000000", "2GB"),
        ("2000000000", "'2 gb'"),
        ("[a, b]", "a, b"),
        ("true", "'yes'"),
        ("n_clusters", "k"),
        ("max_iter", "max-iter"),
    ],
)
def test_spellings_give_the_same_job(load, old, new):
    assert old in CLEAN
    assert load(CLEAN.replace(old, new)) == load(CLEAN)


@pytest.mark.parametrize("name", ["2024.10", "2024-01-15", "007", "12:30", "1.5", "1_0.0"])
def test_a_name_that_looks_like_a_number_stays_as_typed(load, name):
    job = load(CLEAN.replace("output: out", f"output: {name}").replace("[a, b]", name))
    assert (job.output, job.columns) == (name, (name,))


def test_utf16(load):
    assert load(CLEAN, "utf-16") == load(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max_iter", "max_itr", "'max_itr'.*'max_iter'"),
        ("n_clusters", "nclusters", "'nclusters'.*'n_clusters'"),
        ("output: out\n", "", "'output' is missing"),
        ("1000\n", "yes\n", "n_clusters"),
        ("1000\n", "1,000\n", "n_clusters.*'1,000'"),
        ("0.0001", "0,0001", "tol.*'0,0001'"),
        ("max_iter: 20", "k: 20", "n_clusters is given twice"),
        ("[a, b]", "[a, b", "line"),
        ("[a, b]", "NO", "columns.*string, not False"),
        ("output: ", "output:\xa0", "line 2 has a no-break space"),
        ("memory_limit: 2000000000", "cluster: {workrs: 2}", "'cluster.workrs'.*'workers'"),
        ("max_iter: 20", "scheduler: 127.0.0.1:1", "scheduler and memory_limit"),
    ],
)
def test_mistakes_are_named(load, old, new, message):
    with pytest.raises(InputError, match=f"job.yaml.*{message}"):
        load(CLEAN.replace(old, new))


@pytest.mark.parametrize(
    ("text", "value"), [("1", 1), ("1.0", 1.0), ("100%", 1.0), ("5%", 0.05), ("2e5", 200_000)]
)
def test_sample_size_is_rows_or_a_share(text, value):
    size = job_from_flags(
        FitJob, {"input": "a", "output": "b", "n_clusters": "1", "sample_size": text}
    ).sample_size
    assert (size, type(size)) == (value, type(value))


@given(
    st.sampled_from(sorted(FitJob.model_fields)),
    st.recursive(
        st.none()
        | st.booleans()
        | st.integers()
        | st.floats()
        | st.text("0123456789e.-+%,GB naif\n", max_size=8),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "kind"]), inner),
        max_leaves=3,
    ),
)
def test_any_value_is_taken_or_refused_in_one_line(key, value):
    try:
        outcome = job_from_flags(FitJob, {"input": "a", "output": "b", "n_clusters": 2, key: value})
    except InputError as error:
        outcome = str(error)
    assert isinstance(outcome, FitJob) or (key in outcome and "\n" not in outcome)


@pytest.mark.parametrize("name", COMMANDS)
def test_flags_keys_and_reference_agree(name):
    command, kind = cli.commands[name], find_command(name).job_kind
    flags = {parameter.name for parameter in command.params}
    assert flags == set(kind.model_fields) - {"storage_options"}
    reference = (ROOT / "docs/cli.md").read_text()
    assert not [option for flag in command.params for option in flag.opts if f"`{option}" not in reference]


def test_flags_take_precedence(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    job = load(CLEAN, scheduler="127.0.0.1:1", output="here", overwrite=True, resume=None)
    assert (job.memory_limit, job.output, job.overwrite) == (None, str(tmp_path.parent / "here"), True)
    config = load(CLEAN, workers="3", backend="cpu").cluster_config()
    assert (config.kind, config.workers, config.memory_limit) == ("local", 3, 2 * 10**9)


def test_paths_are_relative_to_the_file(command, client, data, rows, tmp_path):
    folder = tmp_path / "mes tâches"
    folder.mkdir()
    np.save(folder / "start.npy", rows[:4])
    np.save(folder / "weights.npy", np.arange(3000))
    np.save("weights.npy", np.ones(3000))
    (folder / "cluster.yaml").write_text(f"address: {client.scheduler.address}")
    shared = {"input": "../data.zarr", "weights": "weights.npy", "cluster": "cluster.yaml"}
    (folder / "fit.yaml").write_text(json.dumps(shared | {"output": "out", "k": 4, "init": "start.npy"}))
    (folder / "predict.yaml").write_text(json.dumps(shared | {"output": "again", "model": "out"}))
    command("run", "mes tâches/fit.yaml").succeeded()
    command("run", "mes tâches/predict.yaml").succeeded()

    flags = ("--init", folder / "start.npy", "--weights", folder / "weights.npy")
    command("fit", data, "-k", 4, "-o", "flags", "--cluster", folder / "cluster.yaml", *flags).succeeded()
    np.testing.assert_array_equal(centers(folder / "out"), centers("flags"))
    np.testing.assert_array_equal(labels(folder / "again"), labels("flags"))
    assert record(folder / "again")["inertia"] == record("flags")["inertia"]


def test_the_key_command_names_the_command(load):
    plain = "input: a\noutput: b\n"
    assert type(load(plain + "k: 2")) is type(load(plain + "k: 2\ncommand: fit")) is FitJob
    assert type(load(plain + "model: m")) is PredictJob
    assert load(plain + "command: sweep\nk: 2:4").n_clusters == [2, 3, 4]
    for text, message in [
        ("command: fitt", "fit, predict, sweep.*'fitt'"),
        ("command: [fit]", "command must be one of"),
        ("command: fit\nmodel: m", "unknown key 'model'"),
        ("model: m\nk: 2", "predict takes no k"),
    ]:
        with pytest.raises(InputError, match=message):
            load(plain + text)


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)) + "tol: *a9",
        "input: x.npy\noutput: out\nk: 2\nsample_size:\n- &a0 [x]\n"
        + "".join(f"- &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)),
        "".join(f"key{n}: 1\n" for n in range(20_000)),
        "columns: " + "[" * 5000 + "]" * 5000,
    ],
    ids=["aliases", "aliases under a known key", "keys", "nesting"],
)
def test_a_job_file_past_a_limit_is_refused(command, tmp_path, text):
    (tmp_path / "job.yaml").write_text(text)
    command("run", "job.yaml").refused("job.yaml", "too large")
