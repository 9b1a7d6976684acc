"""Prints the UUID of each device that CUDA shows to this environment, in CUDA's order. Makes no context.

It runs as a script in a process of its own, because a process cannot undo `cuInit`.
"""

import ctypes
import sys

_NO_DEVICE = 100


def main() -> None:
    """Prints a line `uuid HEX` for each device, or exits with the error that CUDA gave."""
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        error = cuda[name](*arguments)
        if error:
            sys.exit(0 if error == _NO_DEVICE else f"{name} gave error {error}")

    count = ctypes.c_int()
    device = ctypes.c_int()
    uuid = ctypes.create_string_buffer(16)
    call("cuInit", 0)
    call("cuDeviceGetCount", ctypes.byref(count))
    for ordinal in range(count.value):
        call("cuDeviceGet", ctypes.byref(device), ordinal)
        call("cuDeviceGetUuid_v2", uuid, device)  # the first version gives a slice its parent's UUID
        print(f"\nuuid {uuid.raw.hex()}", flush=True)


if __name__ == "__main__":
    main()
