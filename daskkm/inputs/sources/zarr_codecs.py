"""Decoding one Zarr chunk: the common codecs straight into a buffer, all others through zarr-python."""

from __future__ import annotations

import json
import warnings
from math import prod
from typing import Any

import numpy as np

from daskkm.errors import InputError
from daskkm.inputs.boxes import Shape, cover

UNSPECIFIED_TYPE = ".*does not have a Zarr V3 specification"  # a warning for those who write it
_COMPRESSORS = ("zstd", "blosc", "lz4", "gzip", "zlib")
_UNWRITTEN = 0xA5  # rare as the last byte of numbers
_BLOSC_HEADER_BYTES = 16
_CHECKSUM_BYTES = 4
_ABSENT = 2**64 - 1


def stored_metadata(array: Any) -> dict[str, Any]:
    from zarr.buffer import cpu

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", UNSPECIFIED_TYPE)
        files = array.metadata.to_buffer_dict(cpu.buffer_prototype)
    return json.loads(files[".zarray" if ".zarray" in files else "zarr.json"].to_bytes())


def refuse_pickle(metadata: dict[str, Any], name: str) -> None:
    codecs = repr([metadata.get(key) for key in ("codecs", "filters", "compressor")])
    if "pickle" in codecs.lower():
        raise InputError(f"{name} is stored with the pickle codec, which could run any code")


class ChunkCodec:
    """The encoding of an array's smallest chunks. Any exception from ``decode`` means damage."""

    def __init__(self, metadata: dict[str, Any], dtype: np.dtype, name: str) -> None:
        self.sharding: Sharding | None = None
        self.dtype = dtype  # as stored, once decoded
        steps = self._plan_v2(metadata) if metadata["zarr_format"] == 2 else self._plan_v3(metadata)
        refuse_pickle(metadata, name)
        if 0 in self.shape:
            raise InputError(f"{name} has chunks of shape {self.shape}, but no length can be 0")
        self._ends_in_blosc = steps[-1:] == ["blosc"]
        self._compressor = steps[0] if steps else None
        self.is_direct = dtype.kind in "biuf" and not steps[1:] and self._compressor in (None, *_COMPRESSORS)
        self.is_raw = self.is_direct and not steps
        self.nbytes = prod(self.shape) * dtype.itemsize
        self.strides = tuple(prod(self.shape[axis + 1 :]) * dtype.itemsize for axis in range(len(self.shape)))

    def _plan_v2(self, metadata: dict[str, Any]) -> list[str]:
        self.shape: Shape = tuple(metadata["chunks"])
        self._lone_chunk = {**metadata, "shape": self.shape, "dimension_separator": "."}
        compressor = [metadata["compressor"]["id"]] if metadata["compressor"] else []
        return ["filter"] * bool(metadata.get("filters") or metadata["order"] != "C") + compressor

    def _plan_v3(self, metadata: dict[str, Any]) -> list[str]:
        self.shape = tuple(metadata["chunk_grid"]["configuration"]["chunk_shape"])
        codecs = metadata["codecs"]
        if len(codecs) == 1 and codecs[0]["name"] == "sharding_indexed":
            settings = codecs[0]["configuration"]
            self.sharding = Sharding(settings, self.shape)
            self.shape, codecs = tuple(settings["chunk_shape"]), settings["codecs"]
        self._lone_chunk = metadata | {"shape": self.shape, "codecs": codecs, "attributes": {}}
        self._lone_chunk["chunk_grid"] = {"name": "regular", "configuration": {"chunk_shape": self.shape}}
        self._lone_chunk["chunk_key_encoding"] = {"name": "v2", "configuration": {"separator": "."}}
        if any(codec.get("configuration", {}).get("endian") == "big" for codec in codecs):
            self.dtype = self.dtype.newbyteorder(">")
        return [codec["name"].removeprefix("numcodecs.") for codec in codecs if codec["name"] != "bytes"]

    @property
    def workspace_bytes(self) -> int:
        """What ``decode`` takes beside the encoded bytes and its result."""
        if not self.is_direct:
            return 4 * self.nbytes  # the stages of the pipeline and zarr-python's own result
        return 3 * self.nbytes if self._compressor in ("gzip", "zlib") else 0

    def offset_of(self, index: list[int]) -> int:
        return sum(at * stride for at, stride in zip(index, self.strides, strict=True))

    def decode(self, encoded: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """The chunk. The direct route puts it in the bytes ``out``, if given."""
        if not len(encoded):
            raise ValueError("it is empty")
        # Blosc trusts its header, and would read on past the end of a short chunk.
        if self._ends_in_blosc and len(encoded) < max(_BLOSC_HEADER_BYTES, _number(encoded, 12)):
            raise ValueError(f"its {len(encoded)} bytes are fewer than its header says")
        if not self.is_direct:
            return self._decode_with_zarr(encoded)
        from numcodecs import get_codec

        out = np.empty(self.nbytes, np.uint8) if out is None else out
        # Given a buffer, numcodecs accepts a chunk that fills only part of it. The last byte tells.
        codec, out[-1] = get_codec({"id": self._compressor}), _UNWRITTEN
        codec.decode(encoded, out)
        if out[-1] == _UNWRITTEN and (length := len(codec.decode(encoded))) != self.nbytes:
            raise ValueError(f"it holds {length} bytes instead of {self.nbytes}")
        return out.view(self.dtype).reshape(self.shape)

    def _decode_with_zarr(self, encoded: np.ndarray) -> np.ndarray:
        """Show zarr-python an array of this one chunk, so that it cannot take damage for absence."""
        import zarr
        from zarr.buffer import cpu

        version = self._lone_chunk["zarr_format"]
        files = {
            ".zarray" if version == 2 else "zarr.json": json.dumps(self._lone_chunk).encode(),
            ".".join("0" * len(self.shape)): encoded.data,
        }
        buffers: Any = {key: cpu.Buffer.from_bytes(content) for key, content in files.items()}  # type: ignore[arg-type]
        store = zarr.storage.MemoryStore(buffers, read_only=True)
        return np.asarray(zarr.open_array(store, mode="r", zarr_format=version)[...])


class Sharding:
    """Where the chunks of a shard lie in its file."""

    def __init__(self, settings: dict[str, Any], shard_shape: Shape) -> None:
        self.counts, steps = cover(shard_shape, settings["chunk_shape"]), settings["index_codecs"]
        if [step["name"] for step in steps] not in (["bytes"], ["bytes", "crc32c"]):
            raise InputError("shards with such index codecs are not read; pass dask.array.from_zarr")
        self._checksum = len(steps) == 2
        self._dtype = ">u8" if steps[0]["configuration"]["endian"] == "big" else "<u8"
        self.index_bytes = 16 * prod(self.counts) + _CHECKSUM_BYTES * self._checksum
        self.index_is_first = settings.get("index_location") == "start"

    def decode_index(self, encoded: np.ndarray) -> np.ndarray:
        """Each chunk's offset and length, along the last axis; -1 for an absent chunk."""
        if len(encoded) != self.index_bytes:
            raise ValueError(f"it is shorter than its index of {self.index_bytes} bytes")
        import google_crc32c  # numcodecs has the codec only if its release and zarr's agree on a library

        content = encoded[: 16 * prod(self.counts)]
        if self._checksum and google_crc32c.value(content) != _number(encoded, len(content)):
            raise ValueError("the CRC32C checksum of its index does not match")
        index = content.view(self._dtype).reshape(-1, 2)
        if (index[(index != _ABSENT).any(axis=1)] >= 2**62).any():
            raise ValueError("its index points outside it")
        return index.astype(np.int64).reshape(*self.counts, 2)


def _number(encoded: np.ndarray, start: int) -> int:
    return int.from_bytes(encoded[start : start + 4].tobytes(), "little")
