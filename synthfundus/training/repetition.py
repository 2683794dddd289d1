"""Repetitive training (Alimanov and Islam, 2023): extra steps on batches with a high loss."""

import math
from dataclasses import astuple, dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass
class RepetitionState:
    """Selects the next batch. A repeated batch keeps its seed, and therefore its noise.

    Attributes:
        batch_index: The index of the next batch.
        attempt_count: The optimizer steps taken on that batch so far.
        epoch_loss_sum: The sum of each batch's first loss in the current epoch.
        min_epoch_loss: The lowest mean loss of any completed epoch.
    """

    batch_index: int = 0
    attempt_count: int = 0
    epoch_loss_sum: float = 0.0
    min_epoch_loss: float = math.inf

    def record_loss(self, loss: float, max_attempts: int, batches_per_epoch: int) -> None:
        """Advance to the next batch, unless `loss` exceeds `min_epoch_loss` and attempts remain."""
        if self.attempt_count == 0:
            self.epoch_loss_sum += loss
        self.attempt_count += 1
        if self.attempt_count < max_attempts and loss > self.min_epoch_loss:
            return
        self.batch_index, self.attempt_count = self.batch_index + 1, 0
        if self.batch_index % batches_per_epoch == 0:
            self.min_epoch_loss = min(self.min_epoch_loss, self.epoch_loss_sum / batches_per_epoch)
            self.epoch_loss_sum = 0.0

    def to_tensor(self) -> Tensor:
        """Return the four fields as a float64 vector."""
        return torch.tensor(astuple(self), dtype=torch.float64)

    @classmethod
    def from_tensor(cls, values: Tensor) -> Self:
        """Invert `to_tensor`."""
        batch_index, attempt_count, *losses = values.tolist()
        return cls(int(batch_index), int(attempt_count), *losses)
