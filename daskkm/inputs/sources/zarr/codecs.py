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
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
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
        self._checksum = steps[-1:] == ["crc32c"]
        steps = steps[:-1] if self._checksum else steps
        self._compressor = steps[0] if steps else None
        self.is_direct = dtype.kind in "biuf" and not steps[1:] and self._compressor in (None, *_COMPRESSORS)
        self.is_raw = self.is_direct and not steps and not self._checksum
        self.nbytes = prod(self.shape) * dtype.itemsize
        lengths = [self.shape[axis] for axis in self._order]
        places = [self._order.index(axis) for axis in range(len(self.shape))]
        self.strides = tuple(prod(lengths[place + 1 :]) * dtype.itemsize for place in places)
        self.is_c_order = self._order == sorted(self._order)

    def _plan_v2(self, metadata: dict[str, Any]) -> list[str]:
        self.shape: Shape = tuple(metadata["chunks"])
        self._order = list(range(len(self.shape)))[:: 1 if metadata["order"] == "C" else -1]
        self._lone_chunk = {**metadata, "shape": self.shape, "dimension_separator": "."}
        compressor = [metadata["compressor"]["id"]] if metadata["compressor"] else []
        return ["filter"] * len(metadata.get("filters") or ()) + compressor

    def _plan_v3(self, metadata: dict[str, Any]) -> list[str]:
        self.shape = tuple(metadata["chunk_grid"]["configuration"]["chunk_shape"])
        codecs = metadata["codecs"]
        if len(codecs) == 1 and Sharding.understands(codecs[0]):
            settings = codecs[0]["configuration"]
            self.sharding = Sharding(settings, self.shape)
            self.shape, codecs = tuple(settings["chunk_shape"]), settings["codecs"]
        self._order = list(range(len(self.shape)))
        self._lone_chunk = metadata | {"shape": self.shape, "codecs": codecs, "attributes": {}}
        self._lone_chunk["chunk_grid"] = {"name": "regular", "configuration": {"chunk_shape": self.shape}}
        self._lone_chunk["chunk_key_encoding"] = {"name": "v2", "configuration": {"separator": "."}}
        steps = []
        for codec in codecs:
            settings = codec.get("configuration", {})
            if codec["name"] == "transpose":
                self._order = [self._order[axis] for axis in settings["order"]]
            elif codec["name"] == "bytes":
                self.dtype = self.dtype.newbyteorder(">" if settings.get("endian") == "big" else "<")
            else:
                short = codec["name"].removeprefix("numcodecs.")
                steps.append(short if short in _COMPRESSORS else codec["name"])
        return steps

    @property
    def workspace_bytes(self) -> int:
        """What ``decode`` takes beside the encoded bytes and its result."""
        if not self.is_direct:
            return 4 * self.nbytes  # the stages of the pipeline and zarr-python's own result
        return 3 * self.nbytes if self._compressor in ("gzip", "zlib") else 0

    def offset_of(self, index: list[int]) -> int:
        return sum(at * stride for at, stride in zip(index, self.strides, strict=True))

    def view(self, decoded: np.ndarray) -> np.ndarray:
        """Decoded bytes as the chunk."""
        return np.ndarray(self.shape, self.dtype, decoded, strides=self.strides)

    def decode(self, encoded: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """The chunk. The direct route puts it in the bytes ``out``, if given."""
        if not len(encoded):
            raise ValueError("it is empty")
        # Blosc trusts its header, and would read on past the end of a short chunk.
        if self._ends_in_blosc and len(encoded) < max(_BLOSC_HEADER_BYTES, _number(encoded, 12, 4)):
            raise ValueError(f"its {len(encoded)} bytes are fewer than its header says")
        if not self.is_direct:
            return self._decode_with_zarr(encoded)
        from numcodecs import get_codec

        if self._checksum:
            encoded = _without_checksum(encoded)
        if out is None:
            out = np.empty(self.nbytes, np.uint8)
        if self._compressor is None:
            decoded = encoded
        elif _declared_size(self._compressor, encoded) == self.nbytes:
            get_codec({"id": self._compressor}).decode(encoded, out)
            return self.view(out)
        else:
            # Given a buffer, numcodecs accepts a chunk that fills only part of it.
            decoded = np.frombuffer(get_codec({"id": self._compressor}).decode(encoded), np.uint8)
        if len(decoded) != self.nbytes:
            raise ValueError(f"it holds {len(decoded)} bytes instead of {self.nbytes}")
        out[:] = decoded
        return self.view(out)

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
        self.counts = cover(shard_shape, settings["chunk_shape"])
        self._checksum = len(settings["index_codecs"]) == 2
        self._dtype = ">u8" if settings["index_codecs"][0]["configuration"]["endian"] == "big" else "<u8"
        self.index_bytes = 16 * prod(self.counts) + _CHECKSUM_BYTES * self._checksum
        self.index_is_first = settings.get("index_location") == "start"

    @staticmethod
    def understands(codec: dict[str, Any]) -> bool:
        if codec["name"] != "sharding_indexed":
            return False
        steps = [step["name"] for step in codec["configuration"]["index_codecs"]]
        return steps in (["bytes"], ["bytes", "crc32c"])

    def decode_index(self, encoded: np.ndarray) -> np.ndarray:
        """Each chunk's offset and length, along the last axis; -1 for an absent chunk."""
        if len(encoded) != self.index_bytes:
            raise ValueError(f"it is shorter than its index of {self.index_bytes} bytes")
        index = (_without_checksum(encoded) if self._checksum else encoded).view(self._dtype).reshape(-1, 2)
        if (index[(index != _ABSENT).any(axis=1)] >= 2**62).any():
            raise ValueError("its index points outside it")
        return index.astype(np.int64).reshape(*self.counts, 2)


def _without_checksum(encoded: np.ndarray) -> np.ndarray:
    import google_crc32c  # numcodecs has the codec only if its release and zarr's agree on a library

    content = encoded[:-_CHECKSUM_BYTES]
    if google_crc32c.value(content) != _number(encoded, len(content), _CHECKSUM_BYTES):
        raise ValueError("its CRC32C checksum does not match")
    return content


def _number(encoded: np.ndarray, start: int, length: int) -> int:
    return int.from_bytes(encoded[start : start + length].tobytes(), "little")


def _declared_size(compressor: str, encoded: np.ndarray) -> int | None:
    """The decoded size that the header states, if it does."""
    if compressor == "blosc":
        return _number(encoded, 4, 4)
    if compressor == "lz4":
        return _number(encoded, 0, 4)
    if compressor != "zstd" or encoded[:4].tobytes() != _ZSTD_MAGIC:
        return None
    flags = _number(encoded, 4, 1)  # the frame header descriptor of RFC 8878
    single_segment = flags >> 5 & 1
    length = (single_segment, 2, 4, 8)[flags >> 6]
    start = 6 - single_segment + (0, 1, 2, 4)[flags & 3]
    return _number(encoded, start, length) + 256 * (length == 2) if length else None
