import errno
import os
from itertools import count

import pytest

from daskkm.errors import InputError
from daskkm.files.locations import Location, write_atomic
from daskkm.outputs.folder import OutputFolder


def stage(output, tag, names=("model.npz", "labels.zarr/labels/c.0")):
    staging = output.begin()
    write_atomic(output.checkpoint, tag)
    for name in names:
        write_atomic(staging / name, tag)


def run(path, tag, **options):
    output = OutputFolder(path, **options)
    stage(output, tag)
    output.publish(tag)


def contents(path):
    return {
        file.relative_to(path).as_posix(): file.read_bytes() for file in path.rglob("*") if file.is_file()
    }


def result(tag):
    return dict.fromkeys(["model.npz", "labels.zarr/labels/c.0", "run.json"], tag)


def test_a_result_appears_only_when_published(tmp_path):
    path = tmp_path / "new folder/out"
    output = OutputFolder(f"{path}/")
    assert not path.parent.exists()
    stage(output, b"new")
    assert [name for name in os.listdir(path) if not name.startswith(".")] == ["checkpoint.npz"]
    assert not output.is_complete
    output.publish(b"new")
    assert output.is_complete
    assert contents(path) == result(b"new")
    assert len(os.listdir(path)) == 3


@pytest.mark.parametrize(
    ("name", "resume", "message"),
    [
        ("run.json", False, "already holds a result"),
        ("run.json", True, "already holds a result"),
        ("model.npz", True, "already holds a result"),
        ("checkpoint.npz", False, "unfinished fit; pass --resume"),
        ("notes.txt", False, "not empty"),
    ],
)
def test_a_used_folder_is_refused(tmp_path, name, resume, message):
    (tmp_path / name).write_text("old")
    with pytest.raises(InputError, match=message):
        OutputFolder(tmp_path, resume=resume)


def test_only_resuming_keeps_the_checkpoint(tmp_path):
    stage(OutputFolder(tmp_path), b"killed")
    (tmp_path / "slurm.log").write_text("requeued")
    (tmp_path / ".daskkm-writing-0").write_text("half a checkpoint")
    assert OutputFolder(tmp_path, resume=True).begin().names() == []
    assert (tmp_path / "checkpoint.npz").exists()
    OutputFolder(tmp_path, overwrite=True).begin()
    assert sorted(os.listdir(tmp_path)) == [".daskkm-staging", "slurm.log"]
    assert set(contents(tmp_path).values()) == {b"requeued", b""}


def test_two_runs_into_one_folder_never_mix(tmp_path):
    first, second, third = (OutputFolder(tmp_path) for _ in range(3))
    displaced = first.begin()
    stage(second, b"second")
    write_atomic(displaced / "labels.zarr/labels/c.0", b"a late worker of the first")
    with pytest.raises(InputError, match="another run has taken over"):
        first.publish(b"first")
    first.abandon()
    second.publish(b"second")
    with pytest.raises(InputError, match="another run has put its result"):
        third.begin()
    assert contents(tmp_path) == result(b"second")


def test_overwrite_keeps_the_old_result_until_the_end_and_foreign_files_for_good(tmp_path):
    run(tmp_path, b"old")
    write_atomic(tmp_path / "mine/notes.txt", b"keep")
    output = OutputFolder(tmp_path, overwrite=True)
    stage(output, b"new")
    output.abandon()
    assert contents(tmp_path) == {**result(b"old"), "mine/notes.txt": b"keep", "checkpoint.npz": b"new"}
    stage(output, b"new", ["labels.parquet/part"])
    output.publish(b"new")
    assert contents(tmp_path) == {
        "labels.parquet/part": b"new",
        "run.json": b"new",
        "mine/notes.txt": b"keep",
    }


def test_overwrite_follows_no_link(tmp_path):
    write_atomic(tmp_path / "elsewhere/data", b"keep")
    write_atomic(tmp_path / "out/report.html", b"keep")
    (tmp_path / "out/labels.zarr").symlink_to(tmp_path / "elsewhere")
    run(tmp_path / "out", b"new", overwrite=True)
    assert contents(tmp_path / "elsewhere") == {"data": b"keep"}
    assert contents(tmp_path / "out") == {**result(b"new"), "report.html": b"keep"}


def test_a_crash_at_any_step_of_publishing_leaves_no_false_result(tmp_path, monkeypatch):
    replace = os.replace
    for last_step in count():
        path, steps = tmp_path / str(last_step), count()
        run(path, b"old")
        output = OutputFolder(path, overwrite=True)
        stage(output, b"new")

        def crashing(old, new, steps=steps, last_step=last_step):
            if next(steps) == last_step:
                raise KeyboardInterrupt
            replace(old, new)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", crashing)
            try:
                output.publish(b"new")
                break
            except KeyboardInterrupt:
                output.abandon()
        if output.is_complete:
            assert contents(path) == {**result(b"old"), "checkpoint.npz": b"new"}
        run(path, b"again", resume=True, overwrite=output.is_complete)
        assert contents(path) == result(b"again")
    assert last_step == 6


def test_a_full_disk_keeps_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    run(tmp_path, b"old")
    output = OutputFolder(tmp_path, overwrite=True)
    stage(output, b"new")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*checkpoint\.npz"):
        write_atomic(output.checkpoint, b"newer")
    with pytest.raises(OSError, match="No space left"):
        output.publish(b"new")
    output.abandon()
    assert contents(tmp_path) == {**result(b"old"), "checkpoint.npz": b"new"}


@pytest.mark.parametrize(
    ("path", "relation"),
    [
        ("data/x.zarr/", "is"),
        ("link", "is"),
        ("data", "holds"),
        ("link/out", "lies inside"),
        ("a/../data", "holds"),
    ],
)
def test_the_output_stays_clear_of_the_input(tmp_path, path, relation):
    source = tmp_path / "data/x.zarr"
    source.mkdir(parents=True)
    (tmp_path / "link").symlink_to(source)
    with pytest.raises(InputError, match=f" {relation} the input"):
        OutputFolder(f"{tmp_path}/{path}", inputs=[source], overwrite=True)
    assert not OutputFolder(f"{source}-out", inputs=[Location(source)]).is_complete


def test_a_place_that_cannot_be_a_folder_is_refused(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(InputError, match="is a file"):
        OutputFolder(tmp_path / "file", overwrite=True)
    with pytest.raises(InputError, match="cannot write to"):
        OutputFolder(tmp_path / "file/out").begin()


def test_a_failed_first_run_leaves_nothing(tmp_path):
    output = OutputFolder(tmp_path / "out")
    output.begin()
    output.abandon()
    assert os.listdir(tmp_path) == []
