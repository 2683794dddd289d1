"""Assigns a network's parameters to AdamW and Muon parameter groups."""

from typing import Any

import torch
from torch import nn

from ..config.schedule import ScheduleConfig
from ..runtime.errors import UserError
from .muon import Muon

# Narrower layers, such as those that read or write an image, gain nothing from Muon.
_MUON_MIN_WIDTH = 24
# Ordinal margins exist only with `grade: learned`, and one recipe serves every grade encoding.
_OPTIONAL_PREFIXES = {"margins"}


def build_optimizers(
    schedule: ScheduleConfig, network: nn.Module, dtype: torch.dtype
) -> list[torch.optim.Optimizer]:
    """Return AdamW and, if any parameter uses it, Muon.

    A group's optional `lr_scale` is its learning rate as a multiple of the scheduled one.

    Args:
        schedule: The optimizer settings.
        network: The network to optimize.
        dtype: The precision of Muon's orthogonalization.

    Raises:
        UserError: If a key of `learning_rate_overrides` is the prefix of no parameter name.
    """
    _check_override_prefixes(schedule, network)
    muon_groups: list[dict[str, Any]] = []
    adam_groups: list[dict[str, Any]] = []
    matrices: list[nn.Parameter] = []
    other_parameters: list[nn.Parameter] = []
    learning_rate, use_muon = schedule.learning_rate, schedule.optimizer == "muon"
    overrides = schedule.learning_rate_overrides
    for name, parameter in network.named_parameters():
        is_matrix = parameter.ndim > 1 and min(parameter.shape[:2]) >= _MUON_MIN_WIDTH
        if rates := [rate for prefix, rate in overrides.items() if name.startswith(prefix)]:
            lr_scale = rates[0] / learning_rate
            group = {"params": [parameter], "weight_decay": 0.0, "lr_scale": lr_scale}
            (muon_groups if is_matrix and use_muon else adam_groups).append(group)
        else:
            (matrices if is_matrix else other_parameters).append(parameter)
    adam_groups.insert(0, {"params": other_parameters, "weight_decay": 0.0})
    matrix_group = {"params": matrices, "weight_decay": schedule.weight_decay}
    (muon_groups if matrices and use_muon else adam_groups).append(matrix_group)
    adamw = torch.optim.AdamW(adam_groups, learning_rate, (0.9, schedule.adam_beta2), fused=True)
    if not muon_groups:
        return [adamw]
    return [adamw, Muon(muon_groups, learning_rate, schedule.weight_decay, dtype)]


def _check_override_prefixes(schedule: ScheduleConfig, network: nn.Module) -> None:
    names = [name for name, _ in network.named_parameters()]
    for prefix in schedule.learning_rate_overrides.keys() - _OPTIONAL_PREFIXES:
        if not any(name.startswith(prefix) for name in names):
            choices = ", ".join(sorted({name.split(".")[0] for name in names}))
            raise UserError(
                f"schedule.learning_rate_overrides has the key {prefix!r}, but no parameter name "
                f"starts with it; the top-level names are {choices}."
            )
