"""Safetensors I/O, and utilities for dictionaries of tensors."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ..runtime import distributed
from ..runtime.errors import UserError
from .atomic_io import write_atomically
from .migrations import FORMAT_VERSION, migrate_tensor_key

TensorDict = dict[str, Tensor]


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write a safetensors file atomically, with the format version in its metadata."""
    cpu_tensors = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    with write_atomically(path) as temporary_path:
        # Not `save_file`, which raises SafetensorError instead of OSError on a full disk.
        temporary_path.write_bytes(save(cpu_tensors, {"format_version": str(FORMAT_VERSION)}))


def load_tensors(
    path: Path, device: torch.device | str = "cpu", *, memory_map: bool = False
) -> TensorDict:
    """Load a safetensors file onto `device`, with its keys in the current format.

    Args:
        path: The file.
        device: The device of the tensors.
        memory_map: Whether CPU tensors stay backed by the file, for caches that may exceed memory.
            Windows cannot replace or delete the file until they are released.

    Raises:
        UserError: The file is corrupt.
    """
    try:
        with safe_open(path, "pt", str(device)) as file:
            metadata, keys = file.metadata(), file.keys()
            tensors = {
                migrate_tensor_key(key, path, metadata): file.get_tensor(key) for key in keys
            }
    except SafetensorError:
        raise make_corrupt_file_error(path) from None
    return {key: x.clone() if x.is_cpu and not memory_map else x for key, x in tensors.items()}


def make_corrupt_file_error(path: Path) -> UserError:
    """Return the error for a corrupt file that the command can recreate."""
    return UserError(f"{path} is corrupt; delete it and run the command again to recreate it.")


def load_or_compute_tensors(path: Path, compute: Callable[[], TensorDict]) -> TensorDict:
    """Map a cache file on every rank, after rank 0 has written `compute()` to it if absent."""
    distributed.run_on_main_process(lambda: save_tensors_if_missing(path, compute))
    return load_tensors(path, memory_map=True)


def save_tensors_if_missing(path: Path, compute: Callable[[], TensorDict]) -> None:
    """Write `compute()` to `path` unless that file exists."""
    if not path.exists():
        save_tensors(path, compute())


def concatenate_batches(batches: Sequence[Mapping[str, Tensor]]) -> TensorDict:
    """Concatenate each key's tensors along the batch dimension, and move them to the CPU."""
    return {key: torch.cat([batch[key] for batch in batches]).cpu() for key in batches[0]}


def write_batch_rows(
    columns: TensorDict, batch: Mapping[str, Tensor], start: int, row_count: int
) -> None:
    """Copy `batch` into `columns` from row `start`, allocating `row_count` rows on first use.

    Unlike `concatenate_batches`, this does not fragment the heap with many small tensors.
    """
    for key, values in batch.items():
        if key not in columns:
            columns[key] = torch.empty(row_count, *values.shape[1:], dtype=values.dtype)
        destination = columns[key][start : start + len(values)]
        destination.copy_(values[: len(destination)])


def add_key_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> TensorDict:
    """Rename each key to `prefix.key`."""
    return {f"{prefix}.{key}": tensor for key, tensor in tensors.items()}


def select_by_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> TensorDict:
    """Return the entries named `prefix.key`, renamed to `key`."""
    return {
        key.removeprefix(f"{prefix}."): tensor
        for key, tensor in tensors.items()
        if key.startswith(f"{prefix}.")
    }
