"""Feature extractors from timm."""

from typing import Any

import timm
from pydantic import PositiveInt
from torch import nn

from ..runtime.base_config import BaseConfig
from ..runtime.errors import UserError


class BackboneConfig(BaseConfig):
    """A timm model, truncated after some of its stages."""

    name: str
    """Any timm model that returns feature maps."""
    stages: PositiveInt
    """The number of feature maps to compute, finest first. The coarsest add little for lesions."""


def build_backbone(config: BackboneConfig, pretrained: bool = False) -> nn.Module:
    """Build the feature extractor that `config` describes."""
    remedy = "train without it by adding --set pretrained=false" if pretrained else "choose another"
    return build_feature_extractor(config.name, config.stages, pretrained, remedy)


def build_feature_extractor(
    name: str, stage_count: int | None, pretrained: bool, remedy: str
) -> nn.Module:
    """Build a timm model that returns its first `stage_count` feature maps, or all for None."""
    options = {"out_indices": tuple(range(stage_count))} if stage_count else {}
    return build_timm_model(name, pretrained, remedy, features_only=True, **options)


def build_timm_model(name: str, pretrained: bool, remedy: str, **options: Any) -> Any:
    """Call `timm.create_model(name, pretrained, **options)`.

    Raises:
        UserError: If `name` is not one of timm's architectures, or if loading fails. In the second
            case the message ends with `remedy`.
    """
    # `is_model` accepts only timm's own architectures, never a name that points to a repository.
    if not timm.is_model(name):
        raise UserError(f"timm has no model {name!r}; choose one from `timm.list_models()`.")
    try:
        return timm.create_model(name, pretrained, **options)
    except Exception as error:  # A failed download raises whatever the HTTP client does.
        raise UserError(
            f"{name} could not be loaded ({type(error).__name__}); {remedy}."
        ) from error


def get_stage_widths(feature_extractor: nn.Module) -> list[int]:
    """Return the channel count of each feature map."""
    return feature_extractor.feature_info.channels()  # type: ignore[operator, union-attr]
