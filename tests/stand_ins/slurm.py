import os

import pytest

RUN_HERE = 'bash -c "$(cat "$1")" >/dev/null 2>&1 &\necho "Submitted batch job $!"'


@pytest.fixture
def sbatch(tmp_path, monkeypatch):
    """Installs stand-ins for SLURM's commands, where a job's number is its process id."""

    def install(body):
        for name, text in (("sbatch", body), ("scancel", 'kill "$1"')):
            (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
            (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path))  # where the key goes
    return install
