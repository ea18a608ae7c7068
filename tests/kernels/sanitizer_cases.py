"""Small cases that reach every kernel, for compute-sanitizer: ``python -m tests.kernels.sanitizer_cases``."""

import numpy as np

from daskkm.kernels.cuda import selfcheck
from daskkm.kernels.cuda.backend import CudaBackend
from daskkm.kernels.cuda.launcher import Launcher
from daskkm.kernels.cuda.selfcheck import hard_block
from daskkm.protocols import Preparation
from tests.kernels.backend_checks import check_block, check_rank, upload_rows


def run_cases(native, older):
    backend = CudaBackend(native, fused=True)
    for shape in [(3, 300), (109, 7), (36, 100), (100, 300), (330, 260), (57, 20)]:
        check_block(backend, *hard_block(301, *shape), np.linspace(0, 1, 301))
    if older is not None:
        check_block(CudaBackend(older, fused=True), *hard_block(301, 330, 300))
        check_rank(CudaBackend(older, fused=True), *hard_block(50, 70, 300), 20)
    values, centers = hard_block(601, 21, 71)
    values[::2] += 1e4
    centers[::2] += 1e4
    check_block(CudaBackend(native, fused=False), values, centers, None, Preparation(nodata=values[3, 3]))

    rows, loaded = upload_rows(backend, values), backend.load_centers(centers, values.dtype)
    total = backend.accumulate(None, 0, backend.step(rows, loaded), 2)
    total = backend.accumulate(total, 1, backend.step(rows, loaded), 2)
    backend.export(total)
    backend.update(backend.rounded(total), loaded, True)
    backend.moments(rows)
    check_rank(backend, values[:99], centers, 3)
    backend.load_routes(centers, None, None).nearest_two(values.astype(centers.dtype))
    for check in (selfcheck.why_not_compacting, selfcheck.why_not_following, selfcheck.why_not_searching):
        assert check(Launcher(native), True) is None
    backend.totals(backend.tally(backend.assign(rows, loaded), None, len(centers)))
    backend.download(backend.pairwise(rows, loaded))
    nearest = backend.nearest(rows, loaded, None)
    backend.gather(rows, backend.draw(rows, nearest, 0, 0, 50, np.inf).offsets)
    uniforms = np.random.default_rng(0).random((3, 5))
    backend.greedy(values, np.ones(len(values)), backend.download(nearest), uniforms, 0.0)


if __name__ == "__main__":
    import cupy

    from daskkm.kernels.cuda.device import Device

    cupy.cuda.set_allocator(None)  # inside a pool's slab, a stray access would go unseen
    run_cases(Device(), Device(80) if Device().architecture == 90 else None)
    print("all cases ran")
