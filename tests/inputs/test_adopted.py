"""Results that are published from the scratch folder."""

import os
import uuid
from itertools import count

import pytest

from daskkm.errors import InputError, StoreError
from daskkm.files.locations import Location, write_atomic
from daskkm.outputs.folder import OutputFolder
from tests.inputs.s3 import s3_server  # noqa: F401

WORK = ("a/zarr/c/0", "a/zarr/c/1", "a/image", "b/x", "b/y", "b/twin", "receipt")
RESULT = (
    *("labels.zarr/c/0", "labels.zarr/c/1", "labels.tif", "labels.parquet/0", "labels.parquet/1"),
    *("model.npz", "run.json"),
)


def contents(folder):
    return {entry.key: (folder / entry.key).read_bytes() for entry in folder.listing()}


def prepare(place, tag, **options):
    """Works as a command does: it writes to the scratch folder only if that is empty."""
    output = OutputFolder(place, **options)
    staging = output.begin()
    if contents(output.scratch):
        assert contents(output.scratch) == dict.fromkeys(WORK, tag)
    else:
        for key in WORK:
            write_atomic(output.scratch / key, tag)
    write_atomic(staging / "model.npz", tag)
    output.adopt("labels.zarr", "a/zarr")
    output.adopt("labels.tif", "a/image")
    output.adopt("labels.parquet", "b", {"0": "y", "1": "x"})
    return output


def publish_until(monkeypatch, output, last_step):
    """Stops before that step, with no clearing up, as SIGKILL would. Returns whether it got through."""
    steps = count()

    def counted(operation):
        def step(*arguments):
            if next(steps) >= last_step:
                raise KeyboardInterrupt
            return operation(*arguments)

        return step

    with monkeypatch.context() as patch:
        for name in ("move", "remove", "make_folder"):
            patch.setattr(Location, name, counted(getattr(Location, name)))
        try:
            output.publish(b"new")
        except KeyboardInterrupt:
            return False
    return True


@pytest.mark.parametrize("store", ["disk", "memory"])
def test_a_crash_at_any_step_loses_no_work_and_leaves_no_false_result(tmp_path, monkeypatch, store):
    root = Location(tmp_path if store == "disk" else f"memory://{uuid.uuid4().hex}")
    outcomes = set()
    for last_step in count():
        place = root / str(last_step)
        prepare(place, b"old").publish(b"old")
        if publish_until(monkeypatch, prepare(place, b"new", overwrite=True), last_step):
            break
        found = contents(place)
        outcomes.add(record := found.get("run.json"))
        if record:
            assert {key: found[key] for key in found if key[0] != "."} == dict.fromkeys(RESULT, record)
        output = OutputFolder(place, resume=True, overwrite=bool(record))
        output.begin()
        if record != b"new":
            assert contents(output.scratch) == dict.fromkeys(WORK, b"new")
        prepare(place, b"new", resume=True, overwrite=bool(record)).publish(b"new")
        assert contents(place) == dict.fromkeys(RESULT, b"new")
    assert outcomes == {b"old", None, b"new"}
    root.remove()


def test_a_folder_is_renamed_and_a_late_write_does_not_stand_in_for_it(tmp_path, monkeypatch):
    output, replace = prepare(tmp_path, b"new"), os.replace
    inode = os.stat((output.scratch / "a/zarr").path).st_ino
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", lambda old, new: replace(old, "" if "model.npz" in new else new))
        with pytest.raises(FileNotFoundError):
            output.publish(b"new")
    output.abandon()
    write_atomic(output.scratch / "a/zarr/c/1", b"late")
    prepare(tmp_path, b"new", resume=True).publish(b"new")
    assert contents(Location(tmp_path)) == dict.fromkeys(RESULT, b"new")
    assert (tmp_path / "labels.zarr").stat().st_ino == inode


def test_files_and_folders_are_copied_once_on_s3(s3_server):  # noqa: F811
    place = Location(s3_server.url("données [1]/out"), s3_server.options)
    output = prepare(place, b"new")
    s3_server.traffic.reset()
    output.publish(b"new")
    written = [each.path for each in s3_server.traffic.log if each.method == "PUT" and "labels" in each.path]
    assert sorted(path.partition("/out/")[2] for path in written) == sorted(RESULT[:5])
    assert contents(place) == dict.fromkeys(RESULT, b"new")


def test_a_missing_source_is_refused_before_anything_old_is_touched(tmp_path):
    with pytest.raises(StoreError, match="absent is missing"):
        prepare(tmp_path, b"new").adopt("labels.zarr", "absent")


@pytest.mark.parametrize("journal", [b"[[", b'[["../mine", "labels.zarr", true]]'])
def test_a_damaged_list_of_moves_is_refused(tmp_path, journal):
    write_atomic(tmp_path / "out/.daskkm-scratch/.moves.json", journal)
    with pytest.raises(InputError, match="is damaged"):
        OutputFolder(tmp_path / "out", resume=True).begin()
