"""Seed derivation. All randomness comes from seeds derived here."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

from .device_choice import uses_cuda


def derive_seed(*labels: int | float | str) -> int:
    """Hash `labels` to a seed of 53 bits, which every JSON parser represents exactly."""
    digest = hashlib.sha256("/".join(map(str, labels)).encode()).digest()
    return int.from_bytes(digest[:8]) >> 11


@contextmanager
def fork_seeded_rng(*labels: int | str) -> Iterator[None]:
    """Seed torch with `derive_seed(*labels)` for a block, then restore the caller's RNG state."""
    import torch

    gpu_indices = [torch.cuda.current_device()] if uses_cuda() else []
    with torch.random.fork_rng(gpu_indices):
        gpu_generators = [torch.cuda.default_generators[index] for index in gpu_indices]
        for generator in (torch.default_generator, *gpu_generators):
            generator.manual_seed(derive_seed(*labels))
        yield
