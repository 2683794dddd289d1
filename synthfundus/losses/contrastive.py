"""The SimCLR contrastive objective (Chen et al., 2020) over two views of each image."""

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_nt_xent_loss(embeddings: Tensor, temperature: float) -> Tensor:
    """Return the normalized temperature-scaled cross-entropy (NT-Xent).

    Args:
        embeddings: (2n, width) unit vectors. Rows i and n + i are a positive pair.
        temperature: Divides the cosine similarities.
    """
    similarities, positive_indices = _compute_similarities(embeddings)
    return F.cross_entropy(similarities / temperature, positive_indices)


def compute_contrastive_accuracy(embeddings: Tensor) -> float:
    """Return the fraction of (2n, width) embeddings whose nearest neighbor is their positive."""
    similarities, positive_indices = _compute_similarities(embeddings)
    return float((similarities.argmax(1) == positive_indices).float().mean())


def _compute_similarities(embeddings: Tensor) -> tuple[Tensor, Tensor]:
    # Full precision, because a low temperature amplifies rounding error.
    with torch.autocast(embeddings.device.type, enabled=False):
        similarities = (embeddings @ embeddings.T).fill_diagonal_(-torch.inf)
    indices = torch.arange(len(embeddings), device=embeddings.device)
    return similarities, indices.roll(len(embeddings) // 2)
