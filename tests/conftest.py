import shutil
import signal

import pytest
from hypothesis import HealthCheck, settings

from daskkm.kernels.cuda import why_unavailable

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_collection_modifyitems(config, items):
    """Deselects what cannot run here, so that a skip in the summary always deserves a look."""
    has_gpu = why_unavailable() is None

    def can_run(item):
        marks = {mark.name for mark in item.iter_markers()}
        return (has_gpu or "gpu" not in marks) and not marks >= {"emulated", "large"}

    config.hook.pytest_deselected(items=[item for item in items if not can_run(item)])
    items[:] = filter(can_run, items)


def pytest_runtest_setup(item):
    # A shell ignores Ctrl-C in background jobs, and importing dask_jobqueue makes it exit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if item.get_closest_marker("emulated") and not shutil.which("g++"):
        pytest.skip("the emulator needs g++")
