"""A simulated GPU: real values computed on the CPU, with CUDA's device rules and GPU code paths.

Its tensors report the `meta` device, which needs no driver. Mixing them with CPU tensors raises,
as on CUDA, and a dispatch mode counts the operations that would make the host wait.
"""

import sys
import traceback
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

from synthfundus.runtime.device import DeviceContext
from synthfundus.storage import tensor_io

aten = torch.ops.aten
DEVICE, CPU = torch.device("meta"), torch.device("cpu")
MEMORY_BYTES = 1 << 30
_INDEXING_OPS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# Their result, or its shape, is read back by the host.
_SYNCHRONIZING_OPS = {
    *(aten._local_scalar_dense, aten.equal, aten.is_nonzero, aten.nonzero, aten.masked_select),
    *(aten._unique2, aten.unique_dim, aten.unique_consecutive, aten.bincount),
}


@dataclass
class OperationCounts:
    """What ran on the device. `sync_sites` has the source line of each synchronization."""

    operator_calls: int = 0
    host_to_device_copies: int = 0
    sync_sites: Counter = field(default_factory=Counter)

    @property
    def synchronizations(self):
        return self.sync_sites.total()

    def reset(self):
        self.operator_calls, self.host_to_device_copies, self.sync_sites = 0, 0, Counter()

    def record_sync(self):
        frames = [x for x in traceback.extract_stack() if "/synthfundus/" in x.filename]
        site = frames[-1] if frames else SimpleNamespace(filename="test", lineno=0)
        self.sync_sites[f"{site.filename.rpartition('/synthfundus/')[2]}:{site.lineno}"] += 1

    def record_upload(self, non_blocking):
        self.host_to_device_copies += 1
        if not non_blocking:  # CUDA waits for the stream to drain after a blocking copy.
            self.record_sync()


class DeviceTensor(torch.Tensor):
    """Wraps the CPU tensor `host_data`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host_data):
        tensor = cls._make_wrapper_subclass(
            cls,
            host_data.shape,
            host_data.stride(),
            host_data.storage_offset(),
            dtype=host_data.dtype,
            device=DEVICE,
        )
        tensor.host_data = host_data
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, _types, args=(), kwargs=None):
        return _run_operator(func, args, kwargs or {}, OperationCounts())

    def __deepcopy__(self, memo):
        clone = self.detach().clone().requires_grad_(self.requires_grad)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(clone, self.requires_grad) if is_parameter else clone

    def __repr__(self):
        return f"DeviceTensor({self.host_data})"

    def tolist(self):
        return self.cpu().tolist()

    @property
    def is_meta(self):
        return False


def _is_host_tensor(value):
    return isinstance(value, torch.Tensor) and not isinstance(value, DeviceTensor)


def _check_devices(func, args, kwargs, counts):
    operands = tree_leaves((args, kwargs))
    if func.overloadpacket in _INDEXING_OPS and isinstance(args[0], DeviceTensor):
        for index in (x for x in args[1] if x is not None):
            if _is_host_tensor(index):
                counts.record_upload(non_blocking=False)
            elif index.dtype == torch.bool:
                counts.record_sync()
        operands = tree_leaves(args[2:])
    writes_to_host = func._schema.is_mutable and _is_host_tensor(args[0])
    if writes_to_host or any(_is_host_tensor(x) and x.ndim for x in operands):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func}.")


def _run_operator(func, args, kwargs, counts):
    has_device_input = any(isinstance(x, DeviceTensor) for x in tree_leaves((args, kwargs)))
    target = kwargs.get("device")
    returns_to_device = has_device_input if target is None else target.type == DEVICE.type
    if not (has_device_input or returns_to_device):
        return func(*args, **kwargs)
    counts.operator_calls += 1
    if func.overloadpacket in (aten._to_copy, aten.copy_):
        source, non_blocking = args[0], kwargs.get("non_blocking")
        if func.overloadpacket is aten.copy_:
            source, non_blocking = args[1], non_blocking or any(args[2:])
            returns_to_device = isinstance(args[0], DeviceTensor)
        if _is_host_tensor(source):
            counts.record_upload(non_blocking)
        elif not returns_to_device:
            counts.record_sync()
    elif has_device_input:
        _check_devices(func, args, kwargs, counts)
        if func.overloadpacket in _SYNCHRONIZING_OPS:
            counts.record_sync()

    def unwrap(value):
        return value.host_data if isinstance(value, DeviceTensor) else value

    host_kwargs = tree_map(unwrap, kwargs) | ({"device": CPU} if target else {})
    result = func(*tree_map(unwrap, args), **host_kwargs)
    if not returns_to_device:
        return result
    result = tree_map(lambda x: DeviceTensor(x) if isinstance(x, torch.Tensor) else x, result)
    return return_and_correct_aliasing(func, args, kwargs, result) if has_device_input else result


class _DeviceMode(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        return _run_operator(func, args, kwargs or {}, self.counts)


class _HostDataMode(TorchFunctionMode):
    """Uploads Python data explicitly, because torch would discard it for the `meta` device."""

    def __torch_function__(self, func, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.Tensor.new_tensor and isinstance(args[0], DeviceTensor):
            return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to(DEVICE)
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return func(*args, **kwargs | {"device": None}).to(DEVICE)
        is_indexing = func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__)
        if is_indexing and isinstance(args[0], DeviceTensor):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.tensor(x) if isinstance(x, list | range) else x for x in index)
            values = [x if torch.is_tensor(x) else args[0].new_full((), x) for x in args[2:]]
            args = args[0], index, *values
        return func(*args, **kwargs)


@contextmanager
def _open_safetensors(path, framework, device="cpu"):
    with safe_open(path, framework) as file:
        yield SimpleNamespace(
            metadata=file.metadata,
            keys=file.keys,
            get_tensor=lambda key: file.get_tensor(key).to(device),
        )


@contextmanager
def simulate_gpu():
    """Make `select_device` return the simulated GPU in fp32, and yield its `OperationCounts`."""
    counts, initialize_context = OperationCounts(), DeviceContext.__init__
    initialize_autocast = torch.autocast.__init__
    with pytest.MonkeyPatch.context() as patch:
        for target, name, replacement in [
            (
                DeviceContext,
                "__init__",
                lambda self, *_: initialize_context(self, DEVICE, torch.float32),
            ),
            (DeviceContext, "is_cuda", True),
            (DeviceContext, "enable_cudnn_benchmark", lambda _: nullcontext()),
            (
                torch.autocast,
                "__init__",
                lambda self, _, *a, **kw: initialize_autocast(self, "cpu", *a, **kw),
            ),
            (torch.Tensor, "pin_memory", lambda tensor: tensor),
            (tensor_io, "safe_open", _open_safetensors),
            (
                sys.modules["torch.optim.adam"],
                "_device_dtype_check_for_fused",
                lambda *_, **__: None,
            ),
        ]:
            patch.setattr(target, name, replacement)
        stub_cuda_memory(patch)
        with _HostDataMode(), _DeviceMode(counts):
            yield counts


def stub_cuda_memory(patch):
    """Replace the `torch.cuda` memory functions, which need a driver."""
    properties = SimpleNamespace(total_memory=MEMORY_BYTES)
    patch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    patch.setattr(torch.cuda, "mem_get_info", lambda _: (MEMORY_BYTES, MEMORY_BYTES))
    patch.setattr(torch.cuda, "max_memory_allocated", lambda _: 0)
    patch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
