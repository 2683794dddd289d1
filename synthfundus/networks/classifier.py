"""The downstream classifier of the grading benchmark: any timm model with an ordinal head."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from timm.layers import get_channel_dim
from timm.models import ResNet
from torch import Tensor, nn

from .backbones import build_timm_model
from .layers import to_channels_last

_MIN_MOMENTUM = 0.02


class BackboneSplit(NamedTuple):
    """The layers that are `frozen`, and the `trained` ones that map their output to features."""

    frozen: nn.Module
    trained: nn.Module
    feature_width: int


class _Standardize(nn.Module):
    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.mean, self.std = (nn.Buffer(torch.tensor(x)[:, None, None]) for x in (mean, std))

    def forward(self, images: Tensor) -> Tensor:
        return to_channels_last(((images + 1) / 2 - self.mean) / self.std)


class _MeanMaxPool(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        # A single lesion can decide the grade, but hardly changes the mean.
        features = maps.flatten(2)
        return torch.cat([features.mean(2), features.amax(2)], 1).float()


class PooledBackbone(nn.Module):
    """Maps images in [-1, 1] to mean- and max-pooled features (batch, feature_width)."""

    def __init__(self, name: str, pretrained: bool) -> None:
        super().__init__()
        remedy = "connect to the Hugging Face Hub once, or try it with --recipe smoke"
        self.network = build_timm_model(name, pretrained, remedy, num_classes=0)
        config = self.network.pretrained_cfg
        self.input_size = config["input_size"][-1] if config.get("fixed_input_size") else None
        self.standardize = _Standardize(config["mean"], config["std"])
        self.feature_width = 2 * self.network.num_features

    def split_stages(self) -> "BackboneSplit | None":
        """Return a ResNet's first two stages and its third, or None for another architecture.

        The fourth stage is dropped: it has most of the parameters, and too coarse a grid for
        small lesions.
        """
        if not isinstance(self.network, ResNet):
            return None
        network: Any = self.network  # ResNet adds its stages dynamically.
        stem = network.conv1, network.bn1, network.act1, network.maxpool
        frozen = nn.Sequential(self.standardize, *stem, network.layer1, network.layer2)
        trained = nn.Sequential(network.layer3, _MeanMaxPool())
        return BackboneSplit(frozen, trained, 2 * network.feature_info[3]["num_chs"])

    def forward(self, images: Tensor) -> Tensor:
        if self.input_size:
            images = F.interpolate(images, self.input_size, mode="bilinear", antialias=True)
        maps = self.network.forward_features(self.standardize(images))
        if not isinstance(maps, Tensor):  # Several branches, which only its own head can merge.
            return self.network.forward_head(maps, pre_logits=True).repeat(1, 2).float()
        layout = getattr(self.network, "output_fmt", "NCHW") if maps.ndim == 4 else "NLC"
        maps = maps.movedim(get_channel_dim(layout), 1)
        return _MeanMaxPool()(maps.reshape(len(maps), self.feature_width // 2, -1))


class OrdinalHead(nn.Module):
    """Maps features to logits (batch, grade_count - 1) that the grade exceeds 0, 1 and so on."""

    def __init__(self, feature_width: int, grade_count: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(feature_width, eps=1e-4, affine=False)
        self.slopes = nn.Parameter(torch.zeros(grade_count, feature_width))
        extent = 1 if grade_count > 2 else 0
        self.thresholds = nn.Parameter(torch.linspace(-extent, extent, grade_count - 1))

    def forward(self, features: Tensor) -> Tensor:
        # A cumulative mean at first, or a short run would end near the initial statistics.
        self.norm.momentum = max(1 / (int(self.norm.num_batches_tracked or 0) + 1), _MIN_MOMENTUM)
        # A shared score, through which rare grades benefit from the others, plus a correction each.
        with torch.autocast(features.device.type, enabled=False):
            scores = F.linear(self.norm(features), self.slopes) / self.slopes.shape[1] ** 0.5
        return 2 * scores[:, :1] + scores[:, 1:] - self.thresholds
