"""The `--device` option: which device the running command computes on."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps

from .errors import UserError

_requested_device = "auto"


def uses_cuda() -> bool:
    """Return whether the running command computes on the current CUDA device."""
    import torch

    return _requested_device != "cpu" and torch.cuda.is_available()


@contextmanager
def use_device(device: object) -> Iterator[None]:
    """Compute on `device` for a block.

    Args:
        device: "auto", "cpu", "cuda" or "cuda:N", as a string or a `torch.device`. None keeps the
            choice of an enclosing block, and is "auto" outside any.

    Raises:
        UserError: If `device` is unknown, unsupported or absent.
    """
    global _requested_device
    if device is None:
        yield
        return
    import torch

    index = _parse_cuda_index(str(device))
    previous_device, _requested_device = _requested_device, str(device)
    try:
        with nullcontext() if index is None else torch.cuda.device(index):
            yield
    finally:
        _requested_device = previous_device


def apply_device_argument[**Parameters, Result](
    command: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Decorate a command so that it runs inside `use_device` of its `device` keyword argument."""

    @wraps(command)
    def run_on_device(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        with use_device(options.get("device")):
            return command(*arguments, **options)

    return run_on_device


def _parse_cuda_index(device: str) -> int | None:
    """Validate `device`, and return the N of "cuda:N"."""
    import torch

    if device.startswith("mps"):
        raise UserError(
            f"--device {device} is not supported, because Apple's MPS lacks the float64 "
            "operations that this package uses; use --device cpu."
        )
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::([0-9]+))?", device)):
        raise UserError(f"--device must be auto, cpu, cuda or cuda:N, got {device!r}.")
    index = None if match[1] is None else int(match[1])
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device.startswith("cuda") and (index or 0) >= gpu_count:
        raise UserError(
            f"--device {device} is not available: PyTorch {torch.__version__} finds {gpu_count} "
            "CUDA devices. Check the driver and CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    is_own_gpu = index is None or str(index) == os.environ.get("LOCAL_RANK")
    if not is_own_gpu and os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError(f"--device {device} would put every rank on one GPU; use --device cuda.")
    return index
