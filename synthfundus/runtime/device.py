"""Selection of the compute device and precision, and device memory utilities."""

import ctypes
import platform
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Literal, TypedDict

import psutil
import torch
from torch import Tensor, nn

from . import distributed
from .device_choice import use_device, uses_cuda
from .errors import UserError
from .logging import log_info

Precision = Literal["auto", "fp32"]

_MAX_GPU_CACHE_FRACTION = 0.15
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


class PeakMemory(TypedDict):
    """A process's peak use of host and GPU memory."""

    memory_bytes: int
    gpu_memory_bytes: int


@dataclass(frozen=True)
class DeviceContext:
    """The device that networks run on, and their autocast dtype."""

    device: torch.device
    dtype: torch.dtype

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def enable_cudnn_benchmark(self) -> AbstractContextManager[None]:
        """Return a context that enables cuDNN autotuning, for loops with fixed input shapes."""
        return torch.backends.cudnn.flags(True, benchmark=True) if self.is_cuda else nullcontext()

    def autocast(self) -> torch.autocast:
        """Return a bf16 autocast context, which is disabled in fp32."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype != torch.float32)

    def prepare_for_inference[Network: nn.Module](self, network: Network) -> Network:
        """Move `network` to the device in channels-last layout, in eval mode and frozen."""
        network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return network.eval().requires_grad_(False)

    def can_cache_on_gpu(self, byte_count: int) -> bool:
        """Return whether `byte_count` bytes of data fit on a GPU and leave room for training."""
        if not self.is_cuda:
            return False
        free_bytes, _ = torch.cuda.mem_get_info(self.device)
        return byte_count < _MAX_GPU_CACHE_FRACTION * free_bytes

    def get_peak_memory(self) -> PeakMemory:
        """Return this process's peak memory use so far."""
        return {
            "memory_bytes": _get_peak_host_memory(),
            "gpu_memory_bytes": torch.cuda.max_memory_allocated(self.device) if self.is_cuda else 0,
        }

    def __str__(self) -> str:
        return f"{self.device.type}, {str(self.dtype).removeprefix('torch.')}"


def select_device(precision: Precision = "auto", device: object = None) -> DeviceContext:
    """Select the device, and bf16 only if it is native: emulated bf16 is far slower than fp32.

    Args:
        precision: "fp32" disables bf16.
        device: See `use_device`. By default the running command's, which prefers CUDA.

    Raises:
        UserError: If the device is absent, or this PyTorch build cannot run on it.
    """
    distributed.check_process_group()
    _configure_malloc()
    with use_device(device):
        if uses_cuda():
            selected = torch.device("cuda", torch.cuda.current_device())
            has_native_bf16 = _inspect_gpu(selected)
        else:
            selected, has_native_bf16 = torch.device("cpu"), torch.cpu._is_avx512_bf16_supported()
    use_bf16 = has_native_bf16 and precision == "auto"
    return DeviceContext(selected, torch.bfloat16 if use_bf16 else torch.float32)


@cache
def _inspect_gpu(device: torch.device) -> bool:
    """Check that kernels run on `device`, and return whether it has native bf16."""
    name = torch.cuda.get_device_name(device)
    try:  # `is_available` is also true for a GPU that the wheel has no kernels for.
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        major, minor = torch.cuda.get_device_capability(device)
        raise UserError(
            f"PyTorch {torch.__version__} has no kernels for the {name} (sm_{major}{minor}), only "
            f"for {', '.join(torch.cuda.get_arch_list())}. Install a PyTorch build that lists "
            f"sm_{major}{minor}, or use --device cpu."
        ) from None
    has_native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if not has_native_bf16:
        log_info(
            f"The {name} has no bf16, so it computes in fp32. fp16 is not used, because the "
            "networks train without loss scaling and are not checked against fp16 overflow."
        )
    return has_native_bf16


def get_chunk_size(device: torch.device) -> int:
    """Return how many full-resolution images to process at once. CPU caches hold only a few."""
    return 4 if device.type == "cpu" else 64


def split_for_cache(batch: Tensor) -> tuple[Tensor, ...]:
    """Split a CPU `batch` into chunks whose activations fit in the cache. A GPU's stays whole."""
    return batch.split(get_chunk_size(batch.device)) if batch.is_cpu else (batch,)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device`, through pinned memory so that a GPU copy does not block."""
    # `torch.compile` cannot trace `pin_memory`.
    if needs_upload(tensor, device) and not torch.compiler.is_compiling():
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def needs_upload(tensor: Tensor, device: torch.device) -> bool:
    """Return whether moving `tensor` to `device` is a host-to-device copy."""
    return tensor.is_cpu and device.type != "cpu"


@contextmanager
def translate_out_of_memory(remedy: str) -> Iterator[None]:
    """Convert a GPU out-of-memory error to a `UserError` that ends with `remedy`."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(f"The GPU ran out of memory; {remedy}.") from error


def _get_peak_host_memory() -> int:
    if sys.platform == "win32":  # It has no `resource`, and psutil has the peak only there.
        return psutil.Process().memory_info().peak_wset
    import resource

    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes


def _configure_malloc() -> None:
    # By default glibc unmaps every large freed tensor. The page faults of the next allocation cost
    # several times more than an elementwise operation.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 256 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
