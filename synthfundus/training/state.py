"""The mutable state of one network's training, and its checkpoint file."""

import copy
import zlib
from pathlib import Path

import torch
from torch import Tensor, nn

from ..config.schedule import ScheduleConfig
from ..storage.tensor_io import (
    TensorDict,
    add_key_prefix,
    load_tensors,
    make_corrupt_file_error,
    save_tensors,
    select_by_prefix,
)
from .ema import update_ema
from .optimizers import build_optimizers
from .repetition import RepetitionState


class TrainingState:
    """A network with its EMA copy, optimizers, step counter and position in the batch sequence."""

    def __init__(self, network: nn.Module, schedule: ScheduleConfig, dtype: torch.dtype) -> None:
        self.network = network
        self.ema_network = copy.deepcopy(network).eval().requires_grad_(False)
        self.optimizers = build_optimizers(schedule, network, dtype)
        self.step, self.repetition = 0, RepetitionState()
        self._ema_span = schedule.ema_span

    def advance(self) -> None:
        """Count an optimizer step and update the EMA."""
        self.step += 1
        update_ema(self.ema_network, self.network, self.step, self._ema_span)

    def save(self, path: Path) -> None:
        """Write a checkpoint atomically."""
        tensors: TensorDict = {
            "step": torch.tensor(self.step),
            "repetition": self.repetition.to_tensor(),
            **add_key_prefix("network", self.network.state_dict()),
            **add_key_prefix("ema", self.ema_network.state_dict()),
        }
        for optimizer_index, optimizer in enumerate(self.optimizers):
            for index, moments in optimizer.state_dict()["state"].items():
                tensors |= add_key_prefix(f"optimizer{optimizer_index}.{index}", moments)
        save_tensors(path, tensors | {"checksum": _compute_checksum(tensors)})

    def load(self, path: Path) -> None:
        """Restore a checkpoint.

        Raises:
            UserError: If the file is corrupt.
        """
        tensors = load_tensors(path)
        if tensors.pop("checksum", None) != _compute_checksum(tensors):
            raise make_corrupt_file_error(path)
        self.step = int(tensors["step"])
        self.repetition = RepetitionState.from_tensor(tensors["repetition"])
        self.network.load_state_dict(select_by_prefix("network", tensors))
        self.ema_network.load_state_dict(select_by_prefix("ema", tensors))
        for index, optimizer in enumerate(self.optimizers):
            _load_optimizer_state(optimizer, select_by_prefix(f"optimizer{index}", tensors))


def _load_optimizer_state(optimizer: torch.optim.Optimizer, tensors: TensorDict) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    # Fused AdamW needs each moment in its parameter's memory layout, but files are contiguous.
    state = {
        index: {
            name: torch.empty_like(parameter).copy_(value) if value.ndim else value.clone()
            for name, value in select_by_prefix(str(index), tensors).items()
        }
        for index, parameter in enumerate(parameters)
    }
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})


def _compute_checksum(tensors: TensorDict) -> Tensor:
    """Return a CRC-32 of the data; safetensors validates only the header and the file length."""
    checksum = 0
    for name in sorted(tensors):
        data = tensors[name].detach().cpu().flatten().view(torch.uint8).numpy()
        checksum = zlib.crc32(data, checksum)
    return torch.tensor(checksum)
