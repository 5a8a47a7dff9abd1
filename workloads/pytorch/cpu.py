"""What PyTorch is slow at on a CPU, and how to tell. docs/performance.md has the measurements."""

import ctypes
import functools
import os
import platform

import torch

from timetrial.workloads.pytorch import internals

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_HEAP_BLOCK = 32 * 2**20  # glibc accepts no more.
_KEPT_FREE_BYTES = 2**30
# Up to this context x head size, the bf16 kernel spends longer packing than it saves.
_LARGEST_SMALL_HEAD = 2**13


@torch.compiler.assume_constant_result
def has_bf16() -> bool:
    """Whether bf16 matmuls run on bf16 instructions. Otherwise they are far slower than fp32."""
    return bool(torch.backends.mkldnn.enabled) and _has_bf16_instructions()


@torch.compiler.assume_constant_result
def has_fp16() -> bool:
    return bool(torch.backends.mkldnn.enabled) and _has_fp16_instructions()


def multiplies(half: str | None) -> bool:
    """Whether it has instructions for that 16-bit type."""
    return has_fp16() if half == "fp16" else has_bf16()


@torch.compiler.assume_constant_result
def prefers_onednn() -> bool:
    """Whether oneDNN beats PyTorch's fp32 matmul, which is MKL's and leaves AMD's AVX-512 idle."""
    return bool(torch.backends.mkldnn.enabled) and _is_amd_with_avx512()


def attention_dtype(
    shape_BHTK: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> torch.dtype:
    """fp32 where it is the faster. On the same bf16 inputs it is at least as precise."""
    is_native = has_fp16() if dtype == torch.float16 else has_bf16()
    is_small = shape_BHTK[2] * shape_BHTK[3] <= _LARGEST_SMALL_HEAD
    return torch.float32 if device.type == "cpu" and (is_small or not is_native) else dtype


def keep_freed_memory() -> None:
    """By default a step's tensors go back to the system, and the next faults them in again."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
    libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_FREE_BYTES)
    # Larger tensors get huge pages, which fault 512 times less often. PyTorch reads this once.
    if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


@functools.cache
def _has_bf16_instructions() -> bool:
    # oneDNN also says yes where it only emulates them with plain AVX-512.
    is_native = any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)
    is_built_in = torch.backends.mkldnn.is_available()
    return is_native and is_built_in and internals.onednn_has_bf16()


@functools.cache
def _has_fp16_instructions() -> bool:
    is_native = any(has for name, has in torch.cpu.get_capabilities().items() if "fp16" in name)
    return is_native and torch.backends.mkldnn.is_available() and internals.onednn_has_fp16()


@functools.cache
def _is_amd_with_avx512() -> bool:
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_amd and has_avx512 and torch.backends.mkldnn.is_available()
