"""The ordinal grader that a model's filters use."""

import torch
from torch import Tensor, nn

from .backbones import BackboneConfig, build_backbone, get_stage_widths
from .layers import to_channels_last


class Grader(nn.Module):
    """CORAL (Cao et al., 2020): one score, and a threshold between each two adjacent grades."""

    def __init__(self, config: BackboneConfig, max_pool: bool, grade_count: int) -> None:
        super().__init__()
        self.backbone, self.max_pool = build_backbone(config), max_pool
        widths = get_stage_widths(self.backbone)
        self.feature_width = sum(widths)
        self.head = nn.Linear((1 + max_pool) * widths[-1], 1, bias=False)
        nn.init.zeros_(self.head.weight)
        self.reset_thresholds(grade_count)

    def reset_thresholds(self, grade_count: int) -> None:
        """Create evenly spaced thresholds, centered on 0, for a scale of `grade_count` grades."""
        extent = 3 if grade_count > 2 else 0
        thresholds = torch.linspace(-extent, extent, grade_count - 1)
        self.thresholds = nn.Parameter(thresholds.to(self.head.weight.device))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Grade normalized `images` (batch, 3, height, width).

        Returns:
            Logits (batch, grade_count - 1) that the grade exceeds 0, 1, ..., and the pooled
            features of all stages (batch, feature_width), detached.
        """
        maps = self.backbone(to_channels_last(images))
        means = [stage.mean((2, 3)).float() for stage in maps]
        pooled = means[-1]
        if self.max_pool:  # A single lesion can decide the grade, but hardly changes the mean.
            pooled = torch.cat([pooled, maps[-1].amax((2, 3)).float() / 4], 1)
        score = (pooled * self.head.weight).sum(1, keepdim=True)
        features = torch.cat(means, 1).detach()
        return score - self.thresholds, features.sign() * features.abs().sqrt()
