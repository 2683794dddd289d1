"""A transformer block with locality self-attention (Lee et al., 2021), for feature maps."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_HEAD_COUNT = 4
_MLP_RATIO = 4


class LocalityBlock(nn.Module):
    """Self-attention with a masked diagonal and a learned temperature, followed by an MLP."""

    def __init__(self, width: int, head_dim: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.project = nn.Linear(width, 3 * _HEAD_COUNT * head_dim, bias=False)
        self.log_scale = nn.Parameter(torch.tensor([-0.5 * math.log(head_dim)]))
        self.merge = nn.Linear(_HEAD_COUNT * head_dim, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, _MLP_RATIO * width),
            nn.GELU(),
            nn.Linear(_MLP_RATIO * width, width),
        )

    def forward(self, maps: Tensor) -> Tensor:
        """Transform `maps` (batch, channels, height, width), keeping their shape."""
        tokens = maps.flatten(2).mT
        tokens = tokens + self.merge(self.compute_attention(self.norm(tokens)))
        return (tokens + self.mlp(tokens)).mT.unflatten(2, maps.shape[2:])

    def compute_attention(self, tokens: Tensor) -> Tensor:
        """Attend from each of `tokens` (batch, count, width) to all the others."""
        query, key, value = (
            self.project(tokens).unflatten(2, (3, _HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
        )
        off_diagonal = ~torch.eye(tokens.shape[1], dtype=torch.bool, device=tokens.device)
        query = query * self.log_scale.exp().to(query.dtype)
        attended = F.scaled_dot_product_attention(query, key, value, off_diagonal, scale=1)
        return attended.transpose(1, 2).flatten(2)
