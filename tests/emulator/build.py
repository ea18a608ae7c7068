"""Compiles the runtime and the kernels with g++, and keeps the libraries in the user's cache folder."""

import hashlib
import os
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

OWN_SOURCES = Path(__file__).parent / "src"
COMMON_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-pipe", "-march=native", "-fno-strict-aliasing"]
RUNTIME_FLAGS = [
    "-O3",
    "-Wno-psabi",
    "-fno-semantic-interposition",
    "-Wl,-Bsymbolic-functions",
    # Both of these forbid jumps between stacks.
    "-U_FORTIFY_SOURCE",
    "-fcf-protection=none",
]
KERNEL_FLAGS = [
    "-O1",
    "-g1",
    "-fexpensive-optimizations",  # fuses multiplies and adds, as NVRTC does
    "-fno-math-errno",
    "-fno-exceptions",
    "-fwhole-program",
    "-Werror=return-type",
    "-fsanitize=alignment,bounds-strict,signed-integer-overflow,shift-exponent",
    "-fsanitize=integer-divide-by-zero,float-cast-overflow",
    "-fno-sanitize-recover=all",
    "-nostdlib",
]


class BuildError(Exception):
    """g++ refused a file. It is no RuntimeError, which a back end would take as a reason to fall back."""


def _run_compiler(*arguments):
    result = subprocess.run(["g++", *COMMON_FLAGS, *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        raise BuildError(result.stderr)
    return result.stdout


@cache
def _toolchain():
    """The compiler's version and the processor's features, as its predefined macros give them."""
    return sorted(_run_compiler("-dM", "-E", "-xc++", os.devnull).splitlines())


def _library(identity, arguments):
    digest = hashlib.sha256(repr((_toolchain(), COMMON_FLAGS, identity)).encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "daskkm-emulator"
    path = folder / f"{digest[:32]}.so"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        # Other processes share the folder, so none may see half a file.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            _run_compiler(*arguments, "-o", f"{scratch}/library.so")
            os.replace(f"{scratch}/library.so", path)
    return path


def _contents(paths):
    return [path.read_text() for path in sorted(paths)]


@cache
def runtime_library():
    parts = [OWN_SOURCES / f"{name}.cpp" for name in ("launch", "scheduler", "copies", "matrices")]
    sources = _contents([*parts, OWN_SOURCES / "runtime.h", OWN_SOURCES / "scheduler.h"])
    return _library((sources, RUNTIME_FLAGS), [*RUNTIME_FLAGS, *parts])


def kernel_library(folder, variant, name, architecture):
    """One kernel of a file. The emulator's ptx.cuh is found before the folder's own."""
    file = folder / variant.file
    bounds = re.search(rf"(?:KERNEL|__launch_bounds__)\(([^;{{]*?)\)\s+{name}\(", file.read_text())
    flags = [
        *KERNEL_FLAGS,
        *variant.flags,
        f"-D__CUDA_ARCH__={10 * architecture}",
        f"-DKERNEL_FILE=<{variant.file}>",
        f"-DKERNEL_NAME={name}",
        f"-DKERNEL_BOUNDS={' '.join(bounds[1].split()) if bounds else 1024}",
    ]
    sources = [_contents(paths) for paths in (OWN_SOURCES.iterdir(), folder.glob("*.cuh"), [file])]
    inputs = [f"-I{OWN_SOURCES}", f"-I{folder}", OWN_SOURCES / "entry.cpp", runtime_library()]
    return _library((sources, flags, str(runtime_library())), [*flags, *inputs, "-lm", "-lc", "-lgcc"])
