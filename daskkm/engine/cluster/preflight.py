"""Checks that another process can unpickle our tasks, since one that cannot dies of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

Installation: TypeAlias = tuple[str | None, str] | None
"""daskkm's version, if it has metadata, and a digest of its code. None where it cannot be imported."""


def make_probe() -> Callable[[], Installation]:
    """A nested function is pickled by value, so it also runs where daskkm is missing."""

    def find_daskkm():  # type: ignore[no-untyped-def]  # annotations would refer to this module
        import hashlib
        from contextlib import suppress
        from importlib import metadata, resources

        try:
            import daskkm
        except ImportError:
            return None
        if "_installation" in vars(daskkm):  # a process keeps the code that it has loaded
            return daskkm._installation
        pending, digest, version = [resources.files(daskkm)], hashlib.sha256(), None
        while pending:
            entry = pending.pop()
            if entry.name.endswith(".py"):
                digest.update(entry.read_bytes().replace(b"\r", b""))
            elif entry.name != "__pycache__" and entry.is_dir():
                pending += sorted(entry.iterdir(), key=lambda each: each.name)
        with suppress(metadata.PackageNotFoundError):
            version = metadata.version("daskkm")
        return vars(daskkm).setdefault("_installation", (version, digest.hexdigest()))

    return find_daskkm


def mismatch(name: str, ours: Installation, theirs: Installation) -> str | None:
    """Why the process of this name cannot serve, or None if it can."""
    assert ours is not None
    if theirs is None:
        problem = "cannot import daskkm"
    elif ours[0] and theirs[0] and ours[0] != theirs[0]:
        problem = f"has daskkm {theirs[0]}, but the client has {ours[0]}"
    elif ours[1] != theirs[1]:
        problem = "has a version of daskkm whose code differs from the client's"
    else:
        return None
    return (
        f"{name} {problem}; install the same daskkm on the client, the scheduler and every worker, "
        "and restart those that change"
    )
