"""What Lance and deltalake need to reach a store: fsspec's options for S3 under their names, and back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from daskkm.errors import InputError, StoreError
from daskkm.files.damage import one_line
from daskkm.files.locations import Location
from daskkm.files.urls import scrub

_S3_KEYS = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "token": "session_token",
    "endpoint_url": "endpoint",
    "region_name": "region",
    "anon": "skip_signature",
}


def to_object_store(location: Location) -> dict[str, str] | None:
    if location.is_local:
        return None
    options = {**location.options, **location.options.get("client_kwargs", {})}
    if location.path.startswith("s3"):
        options = {
            f"aws_{_S3_KEYS[key]}" if key in _S3_KEYS else key: value for key, value in options.items()
        }
        if str(options.get("aws_endpoint")).startswith("http://"):
            options["allow_http"] = True
    plain = {key: value for key, value in options.items() if isinstance(value, str | bool)}
    return {key: str(value).lower() if isinstance(value, bool) else value for key, value in plain.items()}


def from_object_store(uri: str, options: Mapping[str, str] | None) -> dict[str, Any]:
    if not uri.startswith("s3"):
        return dict(options or {})
    given = {
        key.lower().removeprefix("aws_").removesuffix("_url"): value for key, value in (options or {}).items()
    }
    found: dict[str, Any] = {ours: given[theirs] for ours, theirs in _S3_KEYS.items() if theirs in given}
    region = found.pop("region_name", None)
    return found | {"anon": found.get("anon") == "true", "client_kwargs": {"region_name": region}}


@contextmanager
def library_errors(location: Location) -> Iterator[None]:
    """These libraries retry for themselves, so what they raise is final. It may quote a URL."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        reason = scrub(one_line(error), location.path, location.options)
        raise StoreError(f"cannot read {location}: {reason}") from None
