"""The structure encoder: an embedding of an eye that is invariant to rotation, crop and colour."""

import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from ..runtime.base_config import BaseConfig
from .backbones import BackboneConfig, build_backbone, get_stage_widths
from .layers import to_channels_last


class StructureArchitecture(BaseConfig):
    """A backbone with an embedding layer and a contrastive projection head."""

    backbone: BackboneConfig
    """The feature extractor."""
    width: PositiveInt
    """The dimension of the structure embedding."""
    projection_dim: PositiveInt
    """The dimension of the projection, which only the contrastive loss uses."""


class StructureEncoder(nn.Module):
    """The network that `StructureArchitecture` describes."""

    def __init__(self, config: StructureArchitecture) -> None:
        super().__init__()
        self.backbone, width = build_backbone(config.backbone), config.width
        self.embed = nn.Linear(get_stage_widths(self.backbone)[-1], width)
        # Eyes are so similar that uncentred embeddings would all be nearly parallel.
        self.standardize = nn.BatchNorm1d(width, affine=False)
        self.project = nn.Sequential(
            nn.Linear(width, width), nn.ReLU(), nn.Linear(width, config.projection_dim)
        )

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the embedding (batch, width) and its unit projection (batch, projection_dim)."""
        pooled = self.backbone(to_channels_last(images))[-1].mean((2, 3))
        structure = self.standardize(self.embed(pooled).float())
        return structure, F.normalize(self.project(structure).float())
