"""The interface between the training loop and a training objective."""

from typing import Any, Protocol, runtime_checkable

import numpy as np
from torch import Tensor, nn

# Scalar metrics (None where undefined) and uint8 sample sheets (height, width, 3), by name.
type ValidationResults = dict[str, float | np.ndarray | None]


class Task(Protocol):
    """A data source and a loss. All randomness must come from torch's seeded global generator."""

    def sample_batch(self, batch_size: int, /) -> Any:
        """Return a random training batch on the training device."""

    def compute_loss(self, network: nn.Module, batch: Any, /) -> Tensor:
        """Return the scalar loss. DistributedDataParallel allows one call of `network` only."""

    def validate(self, network: nn.Module, /) -> ValidationResults:
        """Evaluate `network`, which holds the EMA weights, on held-out data."""


@runtime_checkable
class ContrastiveTask(Task, Protocol):
    """A task whose loss compares the examples of a batch, so each rank samples a full batch."""

    uses_in_batch_negatives: bool
