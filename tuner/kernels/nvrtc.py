"""Compiles generated CUDA with NVRTC, without headers and without fast math.

Kernels handle half types as bits and convert them with PTX, so they need none of CUDA's headers, whose parsing would
take longer than the rest of the compilation.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import tvm_ffi

PRELUDE = """\
#ifdef __CUDACC_RTC__
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long uint64_t;
struct alignas(64) CUtensorMap { unsigned long long opaque[16]; };
#define __asm__ asm
#define __volatile__ volatile
#else
#include <cstdint>
#include <cuda.h>
#endif
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
"""


def compile_cubin(source: str, arch: str, *options: str) -> tuple[bytes, str]:
    """The machine code and the compiler's log."""
    from cuda.bindings import nvrtc

    # NVRTC's own cache would start the driver in every compile process, and would help jobs that asked for no history.
    flags = [flag.encode() for flag in (f"--gpu-architecture={arch}", "--minimal", "--no-cache", *options)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        # This must not be `bytes`: an empty log is one byte long, and Python shares its one-byte strings.
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        text = log.decode(errors="replace").rstrip("\0 \n")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            # A trial keeps only the start of a message, where the log has its warnings.
            errors = "\n".join(line for line in text.splitlines() if "error" in line)
            raise RuntimeError(f"NVRTC: {errors or text}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin), text
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def in_place_of_tvms_compiler(arch: str) -> AbstractContextManager[None]:
    """Have TVM compile through `compile_cubin`.

    TVM's hooks are process-wide, and its own kernels need its own headers, so the hooks are put back afterwards.
    """
    return overriding(
        {
            "tirx.intrinsics.cuda.header_generator": lambda _tags: PRELUDE,
            "tvm_callback_cuda_compile": lambda source: compile_cubin(str(source), arch)[0],
        }
    )


@contextmanager
def overriding(functions: Mapping[str, Any]) -> Iterator[None]:
    """Stand in for some of TVM's global functions."""
    before = {name: tvm_ffi.get_global_func(name, allow_missing=True) for name in functions}
    for name, function in functions.items():
        tvm_ffi.register_global_func(name, function, override=True)
    try:
        yield
    finally:
        for name, function in before.items():
            if function is None:
                tvm_ffi.remove_global_func(name)
            else:
                tvm_ffi.register_global_func(name, function, override=True)
