"""Jobs of several steps, and ``daskkm.run``."""

import json
from pathlib import Path

import pandas as pd
import pytest

import daskkm
from daskkm.commands import load_job, workers
from daskkm.errors import InputError
from tests.product.commands import contents, record

STEPS = [
    {"k": 4, "output": "fit"},
    {"command": "sample", "result": "fit", "size": 40, "output": "sample"},
    {"command": "export", "select": ["fit", "sample"], "output": "dataset"},
]
JOB = {"input": "data.zarr", "seed": 0, "steps": STEPS}


def write(**changed):
    Path("job.yaml").write_text(json.dumps(JOB | changed))
    return "job.yaml"


def test_finished_steps_are_skipped(command, data, tmp_path):
    too_many = [STEPS[0], STEPS[1] | {"size": 3001}, STEPS[2]]
    command("run", write(steps=too_many)).refused("only 3,000 rows")
    fitted = contents(tmp_path / "fit")
    command("run", write()).refused("already holds a result")
    assert command("run", write(), "--resume").succeeded().count("already holds") == 1
    assert contents(tmp_path / "fit") == fitted
    assert pd.read_parquet("dataset/rows.parquet").label.value_counts().tolist() == [10] * 4
    assert daskkm.run(JOB | {"resume": True}) == record("dataset")

    changed = write(steps=[STEPS[0], STEPS[1] | {"size": 8}, STEPS[2]], resume=True)
    command("run", changed).refused("its size is 40, not 8")
    assert command("run", changed, "--overwrite").succeeded().count("already holds") == 1
    assert len(pd.read_parquet("dataset/rows.parquet")) == 8


def test_a_late_step_is_refused_before_the_first_runs(command, data):
    Path("used").mkdir()
    Path("used/notes.txt").touch()
    for last, words in [
        ({"output": "used"}, "is not empty"),
        ({"output": "fit/rows"}, "step 3 shares"),
        ({"output": "data.zarr", "overwrite": True}, "which step 1 reads"),
        ({"selekt": "fit"}, "step 3: unknown key 'selekt'"),
        ({"workers": 2}, "step 3: workers holds for all steps"),
    ]:
        command("run", write(steps=[*STEPS[:2], STEPS[2] | last])).refused(words)
    command("run", write(), "-o", "out").refused("each step has an output")
    command("run", write(threshold=0.9)).refused("no step takes the key 'threshold'")
    for steps in ([], "fit", [["fit"]], None):
        command("run", write(steps=steps)).refused("steps must be a list")
    assert not Path("fit").exists()


def test_a_step_s_own_keys_win_over_the_shared_ones(command):
    _, job = load_job(write(steps=[STEPS[0] | {"seed": 5, "resume": False}, *STEPS[1:]], resume=True), {})
    assert [(step.seed, step.resume) for _, step in job.jobs[:2]] == [(5, False), (0, True)]


def test_a_dry_run_plans_what_it_can(command, data):
    assert command("run", write(), "--dry-run").succeeded().count("cannot be planned before") == 2
    assert not Path("fit").exists()


@pytest.mark.slow
def test_all_steps_share_one_cluster(command, data, monkeypatch):
    started, start = [], workers.start_cluster
    monkeypatch.setattr(workers, "start_cluster", lambda config: started.append(config) or start(config))
    command("run", write(workers=1, resume=True)).succeeded()
    command("run", "job.yaml").succeeded()  # has nothing to do, and so starts none
    assert len(started) == 1
    assert len({record(name)["workers"][0]["name"] for name in ("fit", "sample", "dataset")}) == 1


def test_python_runs_one_job_from_a_mapping_or_a_file(command, data, tmp_path):
    fit = daskkm.run({"input": data, "k": 4, "max-iter": 2, "output": tmp_path / "fit"})
    assert fit == record("fit")
    Path("jobs").mkdir()
    Path("jobs/lists.yaml").write_text(
        "command: partition\nmodel: ../fit\ninput: ../data.zarr\noutput: lists"
    )
    assert daskkm.run(Path("jobs/lists.yaml")) == record("jobs/lists")
    assert Path.cwd() == tmp_path
    with pytest.raises(InputError, match="the job: the key 'output' is missing"):
        daskkm.run({"input": data, "k": 4})
    with pytest.raises(InputError, match="path of a job file or a mapping, not list"):
        daskkm.run(STEPS)
