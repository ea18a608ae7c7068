"""Short digests for fingerprints."""

import hashlib
from collections.abc import Iterable


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(errors="replace"), digest_size=16).hexdigest()


def digest_unordered(items: Iterable[object]) -> str:
    """A digest of items that come in any order, without holding them."""
    return digest(sum(int(digest(item), 16) for item in items))
