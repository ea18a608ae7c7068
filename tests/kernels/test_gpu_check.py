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


def test_the_stages_end_within_nine_minutes_and_name_files_that_exist():
    stages = gpu_check.stages()
    assert max(end for end, _ in stages) < 9 * 60
    parts = {part for _, commands in stages for command in commands.values() for part in command}
    assert {"tests/engine/test_gpu_workers.py", "tests/kernels/test_cuda_commands.py"} <= parts
    modules = [part.replace(".", "/") for part in parts if part.startswith("benchmarks.")]
    assert "benchmarks/gpu/default_fits" in modules
    assert all((gpu_check.ROOT / f"{module}.py").exists() for module in modules)
    assert all((gpu_check.ROOT / part).exists() for part in parts if part.startswith("tests/"))


def test_the_docs_say_what_the_records_say():
    text = (gpu_check.ROOT / "docs/gpu.md").read_text()
    assert all(row in text for row in gpu_check.table_rows())
