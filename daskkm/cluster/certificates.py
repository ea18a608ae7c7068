"""A key and a certificate for one cluster, whose scheduler, nannies and workers admit only who holds them."""

from __future__ import annotations

import os
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from daskkm.errors import InputError

if TYPE_CHECKING:
    from distributed import Security

_FATAL_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_owners: dict[Path, int] = {}  # each folder of keys, and the id of the process that made it


def _key_and_certificate() -> tuple[bytes, bytes]:
    """Not Dask's ``Security.temporary``: a node whose clock is behind would refuse its certificate."""
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = ec.generate_private_key(ec.SECP256R1())  # its handshakes cost less than RSA's
    name, now = x509.Name.from_rfc4514_string("CN=daskkm"), datetime.now(UTC)
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=3650),  # it is of no use once the cluster has closed
    ).sign(key, SHA256())
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return private, certificate.public_bytes(Encoding.PEM)


def _remove_keys_and_die(number: int, _frame: object) -> None:
    for folder, owner in list(_owners.items()):
        if owner == os.getpid():  # a forked child inherits this handler
            shutil.rmtree(folder, ignore_errors=True)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _replace_handlers(old: object, new: signal._HANDLER) -> None:
    if threading.current_thread() is threading.main_thread():
        for number in _FATAL_SIGNALS:
            if signal.getsignal(number) is old:
                signal.signal(number, new)


@contextmanager
def _private_folder(parent: Path | None) -> Iterator[Path]:
    """It is removed after the block, or before a signal ends a program that has no handler of its own."""
    try:
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        temporary = TemporaryDirectory(prefix=".daskkm-keys-", dir=parent, ignore_cleanup_errors=True)
    except OSError as error:
        raise InputError(f"cannot write the cluster's key to {parent}: {error.strerror}") from None
    folder = Path(temporary.name).absolute()
    try:
        _owners[folder] = os.getpid()
        _replace_handlers(signal.SIG_DFL, _remove_keys_and_die)
        if os.name == "posix" and folder.stat().st_mode & 0o077:
            raise InputError(f"{folder.parent} cannot hold the cluster's key: its files cannot be private")
        yield folder
    finally:
        temporary.cleanup()
        _owners.pop(folder, None)
        if not _owners:
            _replace_handlers(_remove_keys_and_die, signal.SIG_DFL)


@contextmanager
def temporary_security(parent: Path | None = None) -> Iterator[Security]:
    """Its files lie in a new folder in ``parent``, by default the system's place for temporary files."""
    from distributed import Security

    with _private_folder(parent) as folder:
        key, certificate = folder / "key.pem", folder / "certificate.pem"
        for file, content in zip((key, certificate), _key_and_certificate(), strict=True):
            file.touch(0o600)
            file.write_bytes(content)
        files = {"tls_ca_file": str(certificate)}
        for role in ("client", "scheduler", "worker"):
            files |= {f"tls_{role}_key": str(key), f"tls_{role}_cert": str(certificate)}
        # Whatever Dask's configuration says of versions and ciphers is meant for other certificates.
        yield Security(True, tls_ciphers=None, tls_min_version=None, tls_max_version=None, **files)
