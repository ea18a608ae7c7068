"""Turns the .cu files into machine code with NVRTC, which needs no driver, and keeps the result on disk."""

from __future__ import annotations

import hashlib
import os
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

SOURCE_FOLDER = Path(__file__).parent / "src"


class CompileError(RuntimeError):
    """NVRTC refused a kernel file."""


@dataclass(frozen=True)
class Variant:
    """One .cu file with the macros that specialise it."""

    file: str
    defines: tuple[tuple[str, str | int], ...] = ()

    @property
    def flags(self) -> list[str]:
        return [f"-D{name}={value}" for name, value in self.defines]


def target_name(architecture: int) -> str:
    """Hopper's warpgroup instructions exist only in its own target."""
    return "sm_90a" if architecture == 90 else f"sm_{architecture}"


def why_unsupported(card: str, architecture: int) -> str | None:
    """Why the installed NVRTC cannot compile for a card, or None if it can."""
    try:
        from cuda.bindings import nvrtc

        (_, major, minor), (_, known) = nvrtc.nvrtcVersion(), nvrtc.nvrtcGetSupportedArchs()
    except (ImportError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        return f"NVRTC cannot be loaded ({cause}); install daskkm's cuda12 or cuda13 extra"
    if architecture in known:
        return None
    remedy = "cuda12 extra in place of cuda13" if architecture < min(known) else "newest cuda13 extra"
    return (
        f"NVRTC {major}.{minor} cannot compile for the {card} (compute capability {architecture / 10}); "
        f"install daskkm's {remedy}"
    )


def compile_variant(variant: Variant, target: str, extra_flags: tuple[str, ...] = ()) -> tuple[bytes, str]:
    """The code and the compiler's log: a cubin for an ``sm_`` target, PTX for a ``compute_`` one.

    CuPy's own compiler is not used, since it flushes subnormal numbers to zero.
    """
    from cuda.bindings import nvrtc

    flags = [f"-arch={target}", "-std=c++17", "--ftz=false", *variant.flags, *extra_flags]
    headers = sorted(SOURCE_FOLDER.glob("*.cuh"))
    _, program = nvrtc.nvrtcCreateProgram(
        (SOURCE_FOLDER / variant.file).read_bytes(),
        variant.file.encode(),
        len(headers),
        [header.read_bytes() for header in headers],
        [header.name.encode() for header in headers],
    )

    def fetch(part: str) -> bytes:
        content = bytearray(getattr(nvrtc, f"nvrtcGet{part}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{part}")(program, content)
        return bytes(content)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        log = fetch("ProgramLog").decode(errors="replace").rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"{variant.file} does not compile for {target}: {log.strip()}")
        return fetch("CUBIN" if target.startswith("sm_") else "PTX"), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def _headers_digest() -> bytes:
    from cuda.bindings import nvrtc

    headers = b"".join(header.read_bytes() for header in sorted(SOURCE_FOLDER.glob("*.cuh")))
    return hashlib.sha256(
        headers + Path(__file__).read_bytes() + repr(nvrtc.nvrtcVersion()).encode()
    ).digest()


def compiled_file(variant: Variant, target: str) -> Path:
    """The file of a variant's code, compiled on first use. It lies beside CuPy's own kernel cache."""
    source = (SOURCE_FOLDER / variant.file).read_bytes()
    digest = hashlib.sha256(_headers_digest() + source + repr((variant.flags, target)).encode()).hexdigest()
    folder = Path(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")).expanduser() / "daskkm"
    path = folder / f"{digest[:32]}.{'cubin' if target.startswith('sm_') else 'ptx'}"
    if not path.exists():
        code, _ = compile_variant(variant, target)
        folder.mkdir(parents=True, exist_ok=True)
        # Workers share the folder, so none may see half a file.
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as partial:
            partial.write(code)
        os.replace(partial.name, path)
    return path
