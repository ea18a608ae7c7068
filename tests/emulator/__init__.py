"""Runs the real CUDA kernels, through the real launch code, on a CPU.

``EmulatedDevice`` stands in for ``daskkm.kernels.cuda.device.Device``. It compiles each kernel with g++ and
runs every CUDA thread as a fiber. It cannot show a race between blocks or streams, since it runs one block
at a time, nor a fragment layout that it and a kernel get wrong alike, nor slowness.
"""

from tests.emulator.arrays import DeviceArray
from tests.emulator.device import EmulatedDevice
from tests.emulator.launch import KernelFault, LaunchError

__all__ = ["DeviceArray", "EmulatedDevice", "KernelFault", "LaunchError"]
