"""The parts of an fsspec URL, and its text without credentials."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::)")
_PROTOCOL = re.compile(r"[a-z][a-z0-9]+")
_CACHES = ("simplecache", "filecache", "blockcache", "cached")
# A secret key may hold slashes, so after "name:" the user info runs to the last @.
# On Azure a name with no password is the container.
_USER_INFO = re.compile(
    r"(?<=://)(?!(?:(?<=abfs://)|(?<=abfss://)|(?<=az://))[\w-]+@)(?:[^\s/:@]*:(?!\d+/|//|:)\S*|[^\s/:]*)@"
)
_QUERY = re.compile(r"(://[^\s?]*)\?([^\s'\"]*=[^\s'\"]*)")
_SHORTEST_SECRET = 4


class Url(NamedTuple):
    """``simplecache::zip://a/b::s3://c/d.zip`` is a cache, an address and the container that it lies in."""

    cache: str  # ends in "::", if there is one
    address: str
    query: str  # of a web address, from its "?" on
    container: str  # begins with "::", if there is one

    @classmethod
    def parse(cls, text: str) -> Url:
        links = text.split("::")
        cache = ""
        while len(links) > 1 and links[0].removesuffix("://") in _CACHES:
            cache += links.pop(0).removesuffix("://") + "::"
        if len(links) > 1 and not is_url(links[-1]):  # workers may have another working directory
            links[-1] = os.path.abspath(os.path.expanduser(links[-1]))
        address = links[0] + "://" if len(links) > 1 and _PROTOCOL.fullmatch(links[0]) else links[0]
        address, mark, query = address.partition("?") if is_web(address) else (address, "", "")
        protocol, separator, path = address.partition("://")
        address = protocol + separator + path.rstrip("/")
        return cls(cache, address, mark + query, "".join(f"::{link}" for link in links[1:]))

    def __str__(self) -> str:
        return "".join(self)

    @property
    def protocols(self) -> list[str]:
        """Those of the address and its containers."""
        links = f"{self.address}{self.container}".split("::")
        return [link.partition("://")[0] for link in links if is_url(link)]


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def is_web(text: str) -> bool:
    return text.startswith(("http://", "https://"))


def redact(text: str) -> str:
    """The text without the user info and query of any URL in it."""
    return _QUERY.sub(r"\1", _USER_INFO.sub("", text))


def scrub(text: str, url: str, options: Mapping[str, object]) -> str:
    """The text without the credentials of any URL, nor those of this URL and its options."""
    text = redact(text)
    in_url = _USER_INFO.findall(url) + [query for _, query in _QUERY.findall(url)]
    secrets = [*_texts_in(options), *re.split("[:/@&]", "&".join(in_url))]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET and "://" not in secret:
            text = text.replace(secret, "***")
    return text


def _texts_in(options: Mapping[str, object]) -> Iterator[str]:
    for value in options.values():
        if isinstance(value, Mapping):
            yield from _texts_in(value)
        elif isinstance(value, str):
            yield value
