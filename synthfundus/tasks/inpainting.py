"""Random choices of the latents that are given to a denoiser, which teach it to inpaint."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..config.recipe import Recipe

# Within an inpainting example, the probabilities that image regions, and each mask, are given.
_IMAGE_PROBABILITY, _MASK_PROBABILITY = 0.4, 0.6
# Holes are the regions where smooth noise of about this period, in latent cells, is high.
_HOLE_PERIOD = 3
# In standard deviations of that noise: holes cover from 5% to 60% of an image.
_MIN_HOLE_THRESHOLD, _MAX_HOLE_THRESHOLD = -0.25, 1.6


def sample_known_masks(recipe: Recipe, latents: Tensor) -> Tensor:
    """Return a `Condition.known_mask` for `latents` (batch, channels, side, side).

    A vessel or lesion mask is given whole or not at all. An image is given except for holes.
    """

    def sample_uniform() -> Tensor:
        return torch.rand_like(latents[:, :1, :1, :1])

    side, known_mask = latents.shape[-1], torch.zeros_like(latents)
    is_inpainting = sample_uniform() < recipe.denoiser.inpainting_probability
    coarse_side = side // _HOLE_PERIOD + 2
    noise = torch.randn(len(latents), 1, coarse_side, coarse_side, device=latents.device)
    noise = F.interpolate(noise, side, mode="bicubic")
    thresholds = (
        _MIN_HOLE_THRESHOLD + (_MAX_HOLE_THRESHOLD - _MIN_HOLE_THRESHOLD) * sample_uniform()
    )
    image_span, *mask_spans = recipe.latent_spans.values()
    has_image = is_inpainting & (sample_uniform() < _IMAGE_PROBABILITY)
    known_mask[:, image_span] = has_image & (noise < thresholds)
    for span in mask_spans:
        known_mask[:, span] = is_inpainting & (sample_uniform() < _MASK_PROBABILITY)
    return known_mask
