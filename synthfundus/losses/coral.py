"""CORAL ordinal regression (Cao et al., 2020): one binary logit per "grade > k" threshold."""

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_coral_loss(logits: Tensor, grades: Tensor) -> Tensor:
    """Return the binary cross-entropy, summed over thresholds and averaged over the batch.

    Args:
        logits: (batch, grade_count - 1). Column k is the logit of "grade > k".
        grades: (batch,) integer labels.
    """
    targets = grades[:, None] > torch.arange(logits.shape[1], device=grades.device)
    total_loss = F.binary_cross_entropy_with_logits(logits, targets.float(), reduction="sum")
    return total_loss / len(grades)


def compute_expected_grade(logits: Tensor) -> Tensor:
    """Return the mean (batch,) of the grade distribution given by (batch, thresholds) logits."""
    return logits.sigmoid().sum(1)
