"""The runner of ``make gpu-check``, with commands that need no GPU."""

import json
import sys

from benchmarks import gpu_check


def test_a_check_ends_on_time_and_leaves_one_record(tmp_path):
    def python(code):
        return [sys.executable, "-c", code]

    first = {"good": python("print('fine')"), "bad": python("exit(1)"), "absent": [str(tmp_path / "none")]}
    late = {"late": python("import time; time.sleep(600)")}
    gpu_check.check("NVIDIA H100 PCIe", [(120, first), (0, late)], tmp_path)

    (path,) = tmp_path.iterdir()
    record = json.loads(path.read_text())
    assert (path.name, record["results"]["good"]["output"]) == ("nvidia-h100-pcie.json", "fine\n")
    (row,) = gpu_check.table_rows(tmp_path)
    assert row.endswith("| good: passed, bad: failed, absent: not run, late: out of time |")
    path.write_text(json.dumps(record | {"code": "of other kernels"}))
    assert gpu_check.table_rows(tmp_path) == ["| A real GPU | Nothing | |"]


def test_the_stages_end_within_nine_minutes_and_cover_every_gpu_test():
    stages = gpu_check.stages()
    assert max(end for end, _ in stages) < 9 * 60
    named = {part for _, commands in stages for command in commands.values() for part in command}
    files = [
        path
        for path in (gpu_check.ROOT / "tests").rglob("test_*.py")
        if "pytest.mark." + "gpu" in path.read_text()
    ]
    relative = [path.relative_to(gpu_check.ROOT) for path in files]
    assert [path for path in relative if not {str(path), str(path.parent)} & named] == []


def test_the_docs_say_what_the_records_say():
    text = (gpu_check.ROOT / "docs/gpu.md").read_text()
    assert all(row in text for row in gpu_check.table_rows())
