"""Tiny kernels, for the tests of the emulator itself."""

from daskkm.kernels.cuda.compiler import Variant
from tests.emulator import EmulatedDevice


def sample_kernel(folder, parameters, body, architecture=90):
    """A device, and a kernel on it with the given body, in which ``t`` is the thread's index."""
    (folder / "sample.cu").write_text(
        "#include <ptx.cuh>\n"
        f'extern "C" __global__ void __launch_bounds__(512) sample({parameters}) {{\n'
        f"int t = threadIdx.x; {body}\n}}\n"
    )
    device = EmulatedDevice(architecture, source_folder=folder)
    return device, device.kernel(Variant("sample.cu"), "sample")
