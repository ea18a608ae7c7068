import shutil

import pytest
from hypothesis import HealthCheck, settings

from daskkm.kernels.cuda import why_unavailable

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_unavailable()):
        pytest.skip(reason)
    if item.get_closest_marker("emulated") and not shutil.which("g++"):
        pytest.skip("the emulator needs g++")
