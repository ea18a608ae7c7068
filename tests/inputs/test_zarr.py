import os
import pickle
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from zarr.codecs import (
    BloscCodec,
    BytesCodec,
    Crc32cCodec,
    GzipCodec,
    ShardingCodec,
    TransposeCodec,
    ZstdCodec,
)

from daskkm.errors import InputError, StoreError
from daskkm.inputs.dataset import open_data
from daskkm.inputs.sources.zarr_codecs import ChunkCodec
from tests.inputs.helpers import read_all, table

X = table()
ENCODINGS = {
    "raw": {"compressors": None},
    "zstd": {"compressors": ZstdCodec()},
    "blosc": {"compressors": BloscCodec()},
    "gzip": {"compressors": GzipCodec()},
    "crc32c": {"compressors": [ZstdCodec(), Crc32cCodec()]},
    "big-endian": {"serializer": BytesCodec(endian="big"), "compressors": None},
    "transposed": {"filters": [TransposeCodec(order=(1, 0))]},
    "dotted keys": {"chunk_key_encoding": {"name": "default", "separator": "."}},
    "two compressors": {"compressors": [GzipCodec(), BloscCodec()]},
    "v2 raw Fortran": {"zarr_format": 2, "compressors": None, "order": "F"},
    "v2 blosc": {"zarr_format": 2, "compressors": numcodecs.Blosc()},
    "v2 lz4": {"zarr_format": 2, "compressors": numcodecs.LZ4()},
    "v2 zlib": {"zarr_format": 2, "compressors": numcodecs.Zlib()},
    "v2 bz2": {"zarr_format": 2, "compressors": numcodecs.BZ2()},
    "v2 filter": {"zarr_format": 2, "compressors": numcodecs.Blosc(), "filters": [numcodecs.Shuffle(1)]},
    "v2 nested keys": {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
}
every_encoding = pytest.mark.parametrize("options", ENCODINGS.values(), ids=ENCODINGS)


def save(path, data=X, chunks=(20, 6), **options):
    zarr.create_array(path, shape=data.shape, dtype=data.dtype, chunks=chunks, **options)[...] = data
    return path


def chunk_file(path, row):
    (file,) = (
        path / key for key in (f"c/{row}/0", f"c.{row}.0", f"{row}.0", f"{row}/0") if (path / key).exists()
    )
    return file


@every_encoding
@pytest.mark.parametrize("target_rows", [7, 40])
def test_every_encoding_reads_back(tmp_path, options, target_rows):
    dataset = open_data(save(tmp_path, chunks=(40, 6), **options))
    assert not dataset.in_memory
    np.testing.assert_array_equal(read_all(dataset.values, target_rows), X, strict=True)


@settings(max_examples=80)
@given(st.data())
def test_any_chunking_and_sharding_gives_the_same_rows(tmp_path_factory, data):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    dtype = data.draw(st.sampled_from(["float16", "float32", "float64", "uint8", "int64"]))
    rows = table(draw(1, 40), draw(1, 6), dtype)
    rows[draw(0, 40) : draw(0, 40)] = 0  # all-fill chunks are not stored
    chunks = (draw(3, 45), draw(1, 7))
    options = dict(data.draw(st.sampled_from(list(ENCODINGS.values()))))
    if "zarr_format" not in options and data.draw(st.booleans()):
        options["shards"] = (chunks[0] * draw(1, 3), chunks[1] * draw(1, 3))
    source = open_data(save(tmp_path_factory.mktemp("zarr"), rows, chunks, **options), absent="fill").values
    np.testing.assert_array_equal(read_all(source, draw(1, 50)), rows, strict=True)
    start = draw(0, len(rows) - 1)
    stop = draw(start + 1, len(rows))
    np.testing.assert_array_equal(source.read(start, stop), rows[start:stop])


@pytest.mark.filterwarnings("ignore:Combining a `sharding_indexed` codec")
@pytest.mark.parametrize(
    "options",
    [
        {"serializer": ShardingCodec(chunk_shape=(10, 3), index_location="start"), "compressors": None},
        {"serializer": ShardingCodec(chunk_shape=(10, 3), index_codecs=[BytesCodec()]), "compressors": None},
        {"serializer": ShardingCodec(chunk_shape=(10, 3)), "compressors": ZstdCodec()},
        {
            "serializer": ShardingCodec(chunk_shape=(10, 6), codecs=[ShardingCodec(chunk_shape=(5, 2))]),
            "compressors": None,
        },
    ],
    ids=["index first", "no index checksum", "compressed whole", "nested"],
)
def test_unusual_shards_read_back(tmp_path, options):
    np.testing.assert_array_equal(read_all(open_data(save(tmp_path, **options)).values), X)


def test_booleans_and_big_endian_come_out_native(tmp_path):
    swapped = open_data(save(tmp_path / "a", X.astype(">f4"), zarr_format=2)).values
    np.testing.assert_array_equal(read_all(swapped), X, strict=True)
    flags = open_data(save(tmp_path / "b", X > 50)).values
    np.testing.assert_array_equal(read_all(flags), (X > 50).astype("uint8"), strict=True)


def test_open_arrays_are_read_by_their_paths(tmp_path):
    with zarr.storage.ZipStore(tmp_path / "x.zip", mode="w") as store:
        save(store, shards=(40, 6))
        with pytest.raises(InputError, match="a finished store"):
            open_data(zarr.open_array(store))
    for data in (
        zarr.open_array(save(tmp_path / "x.zarr")),
        zarr.create_group(tmp_path / "group.zarr").create_array("deep/x", data=X),
        zarr.open_array(zarr.storage.ZipStore(tmp_path / "x.zip", mode="r"), mode="r"),
        tmp_path / "x.zip",
        f"zip://::{tmp_path}/x.zip",
    ):
        source = open_data(data).values
        np.testing.assert_array_equal(read_all(source), X)
        assert pickle.loads(pickle.dumps(source)).fingerprint() == source.fingerprint()


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_group_gives_its_one_table_or_lists_them(tmp_path, zarr_format):
    group = zarr.create_group(tmp_path, zarr_format=zarr_format)
    with pytest.raises(InputError, match="holds no array"):
        open_data(tmp_path)
    group.create_array("train/x", data=X)
    group.create_array("train/w", data=X[:, 0])
    group.create_array("train/id", shape=100, dtype=str)[:] = X[:, 0].astype(str)
    (tmp_path / ".DS_Store").write_text("a file manager's")
    for dataset in (
        open_data(tmp_path, weights="train/w"),
        open_data(group, weights=group["train/w"]),
        open_data(tmp_path / "train/x", weights="w"),
    ):
        np.testing.assert_array_equal(read_all(dataset.values), X)
        np.testing.assert_array_equal(read_all(dataset.weights), X[:, :1])
        assert read_all(dataset.ids).tolist() == X[:, :1].astype(str).tolist()
    group.create_array("test", data=X[:5])
    with pytest.raises(InputError, match="several arrays: 'test', 'train/x'"):
        open_data(tmp_path)
    with pytest.raises(InputError, match=r"no array 'tset'; it has 'test'"):
        open_data(tmp_path, array="tset")
    with pytest.raises(InputError, match=r"weights 'mass' are neither .* 'train/w'"):
        open_data(tmp_path, array="test", weights="mass")
    with pytest.raises(InputError, match=r"\(100,\) .* \(5,\)"):
        open_data(tmp_path, array="test", weights="train/w")
    assert open_data(tmp_path, array="/test").values.shape == (5, 6)


@pytest.mark.parametrize(
    ("data", "message"),
    [(X[0], "2-D"), (X[None], "feature_dim"), (X[:0], "0 sample"), (X.astype("complex64"), "Complex")],
)
def test_wrong_shapes_and_types_are_refused(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        open_data(save(tmp_path, data, chunks=(5,) * data.ndim))


def test_the_pickle_codec_is_refused(tmp_path):
    zarr.create_array(tmp_path, shape=(2, 2), dtype="f4", zarr_format=2, filters=[numcodecs.Pickle()])
    with pytest.raises(InputError, match="pickle"):
        open_data(tmp_path)


@pytest.mark.parametrize("content", ["", "{", "[]", '{"zarr_format": 3, "node_type": "array"}'])
def test_broken_metadata_is_named(tmp_path, content):
    (save(tmp_path) / "zarr.json").write_text(content)
    with pytest.raises(StoreError, match="unreadable Zarr metadata"):
        open_data(tmp_path)


@every_encoding
@pytest.mark.parametrize("kept", [slice(0), slice(3), slice(-1), slice(-8)], ids=str)
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_short_chunk_is_named(tmp_path, options, kept, when):
    file = chunk_file(save(tmp_path, **options), 2)
    opened = open_data(tmp_path) if when == "after" else None
    file.write_bytes(file.read_bytes()[kept])
    with pytest.raises(StoreError, match=f"chunk {file.relative_to(tmp_path)} of .* is damaged"):
        read_all((opened or open_data(tmp_path)).values)


@every_encoding
@pytest.mark.parametrize("rows", [19, 21])
def test_a_sound_chunk_of_the_wrong_size_is_named(tmp_path, options, rows):
    other = save(tmp_path / "other", chunks=(rows, 6), **options)
    shutil.copy(chunk_file(other, 1), chunk_file(save(tmp_path / "x", **options), 1))
    with pytest.raises(StoreError, match="is damaged"):
        read_all(open_data(tmp_path / "x").values)


@pytest.mark.parametrize("name", ["raw", "blosc", "two compressors"])
@pytest.mark.parametrize("kept", [slice(0), slice(10), slice(-1), slice(400, None)], ids=str)
def test_a_short_shard_is_named(tmp_path, name, kept):
    file = chunk_file(save(tmp_path, shards=(40, 6), **ENCODINGS[name]), 1)
    file.write_bytes(file.read_bytes()[kept])
    with pytest.raises(StoreError, match="chunk c/1/0 of"):
        read_all(open_data(tmp_path).values)


@pytest.mark.parametrize("compressors", [Crc32cCodec(), ZstdCodec(checksum=True), GzipCodec()], ids=str)
def test_a_checksum_reveals_a_flipped_byte(tmp_path, compressors):
    file = chunk_file(save(tmp_path, compressors=compressors), 1)
    content = bytearray(file.read_bytes())
    content[100] ^= 1
    file.write_bytes(content)
    with pytest.raises(StoreError, match="chunk c/1/0 of"):
        read_all(open_data(tmp_path).values)


@pytest.mark.parametrize(("options", "key"), [({}, "c/2/0"), ({"shards": (40, 6)}, "c/1/0")])
def test_absent_chunks_read_as_fill_and_are_counted(tmp_path, options, key):
    rows = X.copy()
    rows[40:60] = rows[80:] = 5
    dataset = open_data(save(tmp_path, rows, fill_value=5, **options), absent="fill")
    assert dataset.absent == (2, f"{tmp_path}/{key}")
    np.testing.assert_array_equal(read_all(dataset.values), rows)
    assert open_data(save(tmp_path / "full", **options)).absent == (0, None)


@pytest.mark.parametrize("options", [ENCODINGS["raw"], ENCODINGS["v2 bz2"], {"shards": (40, 6)}])
def test_what_vanishes_later_never_reads_as_fill(tmp_path, options):
    source = open_data(save(tmp_path / "x", **options)).values
    chunk_file(tmp_path / "x", 1).unlink()
    with pytest.raises(StoreError, match="has vanished"):
        read_all(source)
    with pytest.raises(StoreError, match="has changed"):
        source.fingerprint()
    shutil.rmtree(tmp_path / "x")
    for call in (source.fingerprint, lambda: source.read(0, 1)):
        with pytest.raises(StoreError, match="has vanished"):
            call()


def test_the_fingerprint_notices_new_values_but_not_a_new_path(tmp_path):
    source = open_data(save(tmp_path / "x", compressors=None)).values
    (tmp_path / "link").symlink_to(tmp_path / "x")
    (tmp_path / "x/notes.txt").write_text("not a chunk")
    for spelling in (
        tmp_path / "link",
        f"{tmp_path}/x/",
        f"file://{tmp_path}/x",
        os.path.relpath(tmp_path / "x"),
    ):
        assert open_data(spelling).values.fingerprint() == source.fingerprint()
    zarr.open_array(tmp_path / "x")[50, 0] = -1
    with pytest.raises(StoreError, match="has changed"):
        source.fingerprint()


def test_a_memory_store_is_read_unless_it_lacks_chunks():
    group = zarr.create_group({})
    array = group.create_array("x", data=X, chunks=(50, 6))
    for data in (array, group):
        np.testing.assert_array_equal(open_data(data).values.compute(), X)
    array[:50] = 0
    with pytest.raises(InputError, match="lacks chunks"):
        open_data(array)


@pytest.mark.parametrize("name", ["zstd", "blosc", "gzip", "v2 lz4", "v2 zlib"])
def test_a_chunk_may_end_in_the_byte_that_marks_an_unfilled_buffer(tmp_path, name):
    rows = np.full((40, 6), 0xA5, np.uint8)
    np.testing.assert_array_equal(read_all(open_data(save(tmp_path, rows, **ENCODINGS[name])).values), rows)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("chunks", [(50, 6), (47, 2)])
def test_a_split_chunk_is_decoded_once_a_pass(tmp_path, monkeypatch, threads, chunks):
    decoded, decode = [], ChunkCodec.decode
    monkeypatch.setattr(ChunkCodec, "decode", lambda *arguments: decoded.append(1) or decode(*arguments))
    source = open_data(save(tmp_path, chunks=chunks)).values
    with ThreadPoolExecutor(threads) as pool:
        blocks = list(pool.map(lambda span: source.read(*span), pairwise(source.block_edges(10))))
    np.testing.assert_array_equal(np.concatenate(blocks), X)
    # A thread that lags behind may find its chunk gone.
    assert len(decoded) <= threads * zarr.open_array(tmp_path).nchunks


@pytest.mark.slow
@pytest.mark.parametrize("name", ["raw", "zstd", "gzip", "big-endian", "two compressors", "v2 filter"])
@pytest.mark.parametrize("chunks", [(8192, 64), (32768, 64), (30011, 8), (1000, 64)])
def test_reading_stays_within_the_stated_overhead(tmp_path, name, chunks):
    source = open_data(save(tmp_path, table(40_000, 64), chunks, **ENCODINGS[name])).values
    edges = source.block_edges(8192).tolist()
    buffer = np.empty((edges[1], 64), "float32")
    source.read(0, 1)  # imports are not the read's
    source.close()
    tracemalloc.start()
    for start, stop in pairwise(edges):
        source.read(start, stop, buffer[: stop - start])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= source.read_overhead_bytes(edges[1]) + 200_000


def test_a_source_of_100_000_chunks_pickles_small(tmp_path):
    array = zarr.create_array(tmp_path, shape=(10**8, 4), chunks=(1000, 4), dtype="float32")
    array[-1] = 1
    dataset = open_data(tmp_path, absent="fill")
    assert len(pickle.dumps(dataset)) < 20_000
    assert dataset.absent.count == 99_999
    assert dataset.values.read(10**8 - 2, 10**8)[:, 0].tolist() == [0, 1]
