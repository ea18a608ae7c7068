"""Stand-ins for the GPU libraries. Each behaves as its library's source does, in the things that daskkm asks.

They follow CuPy 14, RMM 26.10, dask-cuda 26.10 and NVML. ``installed`` makes them importable.
"""

import sys
from contextlib import contextmanager
from pathlib import Path

PACKAGES = Path(__file__).parent / "packages"
_REPLACED = (
    *(path.stem for path in PACKAGES.iterdir() if not path.name.startswith("_")),
    "daskkm.kernels.cuda.device",
    "daskkm.kernels.cuda.memory",
)


def _take_modules():
    names = [name for name in sys.modules if any(f"{name}.".startswith(f"{top}.") for top in _REPLACED)]
    return {name: sys.modules.pop(name) for name in names}


@contextmanager
def installed():
    """Fresh stand-ins, in place of the real libraries if those are here."""
    real = _take_modules()
    sys.path.insert(0, str(PACKAGES))
    try:
        yield
    finally:
        sys.path.remove(str(PACKAGES))
        _take_modules()
        sys.modules.update(real)
