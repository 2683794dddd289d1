"""Resizing generated pairs to the output resolution."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from ..config.components import UpscalerConfig
from ..networks.layers import apply_box_filter
from ..runtime.device import DeviceContext
from ..transforms.batch import ImageBatch, build_fov_masks
from ..transforms.normalization import NORMALIZATIONS, to_raw_channels
from .checkpoint import Checkpoint
from .components import load_upscaler


def to_padded_channels(images: ImageBatch) -> Tensor:
    """Return an upscaler's input: raw channels, extended past the rim so that it stays bright."""
    channels, fov_masks = to_raw_channels(images), images.get_fov_masks()
    local_sums = apply_box_filter(torch.cat([channels * fov_masks, fov_masks], 1), 5)
    return channels.where(fov_masks > 0, local_sums[:, :-1] / (local_sums[:, -1:] + 1e-6))


@dataclass(frozen=True)
class SuperResolver:
    """Applies a model's upscalers.

    Attributes:
        upscalers: Each network with the pixel channels that it upscales, in channel order.
    """

    upscalers: Sequence[tuple[nn.Module, range]]
    device_context: DeviceContext

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        """Load the upscalers of `checkpoint`. A model without any only resamples."""
        recipe = checkpoint.recipe
        upscalers = [
            (load_upscaler(checkpoint, name), recipe.get_pixel_channels(name))
            for name in recipe.component_names
            if isinstance(recipe.get_component(name), UpscalerConfig)
        ]
        return cls(upscalers, checkpoint.device_context)

    @torch.no_grad()
    def __call__(self, images: ImageBatch, resolution: int) -> ImageBatch:
        """Upscale `images` if `resolution` is larger than theirs, then resample to it."""
        if self.upscalers and resolution > images.resolution:
            chunks = zip(*map(self._upscale_chunk, images.iter_chunks()), strict=True)
            pixels, vessel_masks = map(torch.cat, chunks)
            images = ImageBatch(pixels, images.apertures, vessel_masks)
        return images.resize(resolution)

    def _upscale_chunk(self, images: ImageBatch) -> tuple[Tensor, Tensor]:
        inputs = to_padded_channels(images)
        with self.device_context.autocast():
            outputs = torch.cat(
                [network(inputs[:, span.start : span.stop]) for network, span in self.upscalers], 1
            )
        fov_masks = build_fov_masks(images.apertures, outputs.shape[-1], outputs.device)
        pixels = NORMALIZATIONS["raw"].denormalize(outputs[:, :3], outputs, fov_masks)
        return pixels, outputs[:, 3:].sigmoid() * fov_masks
