"""Opening and reading many small files on a local S3 server that takes 50 ms to answer each request.

python benchmarks/remote.py [--files 200] [--rows 1000] [--latency 0.05]

Run as a script, it measures whichever daskkm PYTHONPATH leads to. The server is moto, in another process.
Its answers to reads are replayed from memory, so that its own slowness stays out of the figures, and
connections stay open, as S3's do.
"""

import argparse
import asyncio
import io
import multiprocessing
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import s3fs

WIDTH = 32


def serve(latency, ports, requests, peak):
    from aiohttp import web
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.test import Client

    store, answers, waiting = Client(DomainDispatcherApplication(create_backend_app)), {}, set()

    async def handle(request):
        key, is_read = (
            (request.method, request.path_qs, request.headers.get("Range")),
            request.method != "PUT",
        )
        if not is_read or key not in answers:
            content, headers = await request.read(), dict(request.headers)
            answers[key] = store.open(request.path_qs, method=request.method, headers=headers, data=content)
        if is_read:
            waiting.add(id(request))
            requests.value += 1
            peak.value = max(peak.value, len(waiting))
            await asyncio.sleep(latency)
            waiting.remove(id(request))
        answer = answers[key]
        return web.Response(body=answer.data, status=answer.status_code, headers=dict(answer.headers))

    application = web.Application(client_max_size=2**40)
    application.router.add_route("*", "/{path:.*}", handle)
    listening = socket.create_server(("127.0.0.1", 0))
    ports.put(listening.getsockname()[1])
    web.run_app(application, sock=listening, print=None)


def encode(kind, rows, chunk_rows=None):
    file = io.BytesIO()
    if kind == "npy":
        np.save(file, rows)
    elif kind == "parquet":
        pq.write_table(pa.table({"v": pa.FixedSizeListArray.from_arrays(rows.ravel(), WIDTH)}), file)
    else:
        with h5py.File(file, "w") as content:
            content.create_dataset("x", data=rows, chunks=(chunk_rows, WIDTH))
    return file.getvalue()


def measure(url, options, start, requests, peak):
    """Seconds, requests and the most in flight: for opening, and for a fit that reads the rows once."""
    from daskkm import KMeans, open_data

    def counted(call):
        requests.value = peak.value = 0
        began = time.perf_counter()
        result = call()
        return result, (time.perf_counter() - began, requests.value, peak.value)

    data, opening = counted(lambda: open_data(url, storage_options=options))
    _, reading = counted(lambda: KMeans(len(start), init=start, max_iter=1, backend="cpu").fit(data))
    return opening, reading


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=200)
    parser.add_argument("--rows", type=int, default=1000, help="in each file")
    parser.add_argument("--latency", type=float, default=0.05, help="seconds")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    context = multiprocessing.get_context("spawn")
    ports, requests, peak = context.Queue(), context.Value("i"), context.Value("i")
    context.Process(target=serve, args=(arguments.latency, ports, requests, peak), daemon=True).start()
    options = {"key": "dummy", "secret": "dummy", "endpoint_url": f"http://127.0.0.1:{ports.get()}"}
    options["client_kwargs"] = {"region_name": "us-east-1"}
    fs = s3fs.S3FileSystem(**options)
    fs.call_s3("create_bucket", Bucket="bench")
    rows = np.random.default_rng(0).normal(size=(arguments.files * arguments.rows, WIDTH)).astype(np.float32)
    files = {"bench/chunks.h5": encode("h5", rows, arguments.rows)}
    for number, part in enumerate(np.split(rows, arguments.files)):
        files |= {f"bench/{kind}/{number}.{kind}": encode(kind, part) for kind in ("npy", "parquet")}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fs.pipe_file, files, files.values()))

    print("| Input | Open, s | Requests | Read, s | Requests | Most in flight | Both, s |")
    print("|---|---|---|---|---|---|---|")
    for name in ("npy", "parquet", "chunks.h5"):
        # The first run compiles the kernels and fills the server's memory.
        runs = [
            measure(f"s3://bench/{name}", options, rows[:4], requests, peak)
            for _ in range(1 + arguments.repeats)
        ]
        opening, reading = min(runs[1:], key=lambda run: run[0][0] + run[1][0])
        print(
            f"| {name} | {opening[0]:.2f} | {opening[1]} | {reading[0]:.2f} | {reading[1]} | {reading[2]} "
            f"| {opening[0] + reading[0]:.2f} |"
        )


if __name__ == "__main__":
    main()
