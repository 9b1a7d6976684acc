"""Just enough of CUDA's driver API for a workload. The driver compiles the PTX, so no toolkit is needed."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p

# Each thread does `steps` dependent multiply-adds and stores the result, so that none can be left out.
PTX = """
.version 6.0
.target sm_50
.address_size 64

.visible .entry spin(.param .u64 result, .param .u32 steps)
{
    .reg .pred %more;
    .reg .u32 %left, %thread;
    .reg .u64 %address;
    .reg .f32 %value;
    ld.param.u32 %left, [steps];
    mov.u32 %thread, %tid.x;
    cvt.rn.f32.u32 %value, %thread;
again:
    fma.rn.f32 %value, %value, 0f3F7FFFF0, 0f3F800000;
    sub.u32 %left, %left, 1;
    setp.ne.u32 %more, %left, 0;
    @%more bra again;
    ld.param.u64 %address, [result];
    cvta.to.global.u64 %address, %address;
    st.global.f32 [%address], %value;
    ret;
}
"""
_THREADS_PER_BLOCK = 256


class Cuda:
    """A context on the first visible device, until the process ends."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        device = c_int()
        context = c_void_p()
        module = c_void_p()
        self._kernel = c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(device), 0)
        self._call("cuDevicePrimaryCtxRetain", byref(context), device)
        self._call("cuCtxSetCurrent", context)
        self._call("cuModuleLoadData", byref(module), PTX.encode())
        self._call("cuModuleGetFunction", byref(self._kernel), module, b"spin")
        self._result = self.allocate(4)

    def allocate(self, size_bytes: int) -> c_uint64:
        pointer = c_uint64()
        self._call("cuMemAlloc_v2", byref(pointer), c_size_t(size_bytes))
        return pointer

    def free(self, pointer: c_uint64) -> None:
        self._call("cuMemFree_v2", pointer)

    def spin(self, launches: int, blocks: int, steps: int) -> None:
        """Returns when all the launches have run."""
        step_count = c_uint(steps)
        parameters = (c_void_p * 2)(ctypes.addressof(self._result), ctypes.addressof(step_count))
        shape = (blocks, 1, 1, _THREADS_PER_BLOCK, 1, 1)
        for _ in range(launches):
            self._call("cuLaunchKernel", self._kernel, *shape, 0, None, parameters, None)
        self._call("cuCtxSynchronize")

    def _call(self, name: str, *arguments: object) -> None:
        if error := getattr(self._library, name)(*arguments):
            raise SystemExit(f"{name} gave CUDA error {error}")
