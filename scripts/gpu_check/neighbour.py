"""A program that shares an executor's MPS server, and faults.

Usage: neighbour.py EXECUTOR_PID unmapped|misaligned|trap
It prints `ready`, waits for a line, raises the fault, and prints the CUDA error that it got.
"""

import ctypes
import os
import sys
from pathlib import Path

# Writes to the address that it is given, or traps if that is zero.
PTX = b"""
.version 7.0
.target sm_80
.address_size 64
.visible .entry write_to(.param .u64 address) {
    .reg .u64 %target;
    .reg .pred %is_null;
    ld.param.u64 %target, [address];
    setp.eq.u64 %is_null, %target, 0;
    @%is_null trap;
    st.global.u32 [%target], 1;
    ret;
}
"""


def main(executor: str, kind: str) -> None:
    for setting in Path(f"/proc/{executor}/environ").read_text().split("\0"):
        name, _, value = setting.partition("=")
        if name in ("CUDA_MPS_PIPE_DIRECTORY", "CUDA_VISIBLE_DEVICES"):
            os.environ[name] = value
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if error := getattr(cuda, name)(*arguments):
            sys.exit(f"{name} failed with {error}")

    context, stream, module, kernel = (ctypes.c_void_p() for _ in range(4))
    address, zero, size = ctypes.c_uint64(), ctypes.c_uint64(0), ctypes.c_size_t(2 << 20)
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuStreamCreate", ctypes.byref(stream), 1)
    call("cuModuleLoadData", ctypes.byref(module), PTX)
    call("cuModuleGetFunction", ctypes.byref(kernel), module, b"write_to")
    if kind == "unmapped":
        call("cuMemAddressReserve", ctypes.byref(address), size, zero, zero, zero)
    elif kind == "misaligned":
        call("cuMemAlloc_v2", ctypes.byref(address), size)
        address.value += 1
    print("ready", flush=True)
    input()
    call("cuLaunchKernel", kernel, 1, 1, 1, 32, 1, 1, 0, stream, (ctypes.c_void_p * 1)(ctypes.addressof(address)), None)
    print(cuda.cuStreamSynchronize(stream), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
