"""Seeded Gaussian noise that is computed on any device, and is the same on all of them.

Torch's generators differ between devices, and its CPU generator keeps only 32 bits of a seed. This
is SplitMix64 (Steele et al., 2014), whose output is a function of the seed and a counter alone.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..runtime.device import to_device

# Torch has no unsigned 64-bit arithmetic, but signed arithmetic wraps around to the same bits.
_INCREMENT, _FIRST_MULTIPLIER, _SECOND_MULTIPLIER = (
    value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
# A float32 holds this many bits, and a half, exactly.
_UNIFORM_BITS = 23


def sample_seeded_noise(
    seeds: Sequence[int], shape: Sequence[int], device: torch.device | None = None
) -> Tensor:
    """Return noise (len(seeds), *shape) in which each row depends only on its 64-bit seed."""
    device, count = device or torch.device("cpu"), math.prod(shape)
    states = to_device(torch.from_numpy(np.array(seeds, np.uint64).view(np.int64)), device)
    counters = torch.arange(1, (count + 1) // 2 + 1, device=device)
    words = _mix_bits(_mix_bits(states)[:, None] + _INCREMENT * counters).view(torch.int32)
    uniforms = ((words[:, :count] & (2**_UNIFORM_BITS - 1)) + 0.5) / 2**_UNIFORM_BITS
    return (math.sqrt(2) * (2 * uniforms - 1).erfinv()).view(len(seeds), *shape)


def _mix_bits(words: Tensor) -> Tensor:
    words = (words ^ _shift_right(words, 30)) * _FIRST_MULTIPLIER
    words = (words ^ _shift_right(words, 27)) * _SECOND_MULTIPLIER
    return words ^ _shift_right(words, 31)


def _shift_right(words: Tensor, bit_count: int) -> Tensor:
    """Shift without extending the sign."""
    return (words >> bit_count) & (2 ** (64 - bit_count) - 1)
