"""Sampling from the teacher when masks, or parts of an image, are given."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..networks.conditioning import Condition
from ..transforms.acquisition import locate_discs_in_masks
from ..transforms.batch import LESION_CHANNEL_COUNT, ImageBatch
from .generator import ImageGenerator, SampleRequest
from .lesion_areas import measure_lesion_areas


def complete_latents(
    generator: ImageGenerator,
    condition: Condition,
    latents: Tensor,
    known_mask: Tensor,
    seeds: Sequence[int],
) -> Tensor:
    """Return standardized `latents`, generated anew wherever `known_mask` is 0."""
    condition = condition._replace(known_latents=latents, known_mask=known_mask)
    predict = generator.build_predictor(condition, generator.recipe.sampling)
    sampled = generator.solve_latents(predict, generator.sample_noise(seeds))
    return condition.insert_known_latents(sampled)


def build_known_mask(generator: ImageGenerator, latents: Tensor, *codec_names: str) -> Tensor:
    """Return a `Condition.known_mask` that is 1 on all channels of the named codecs."""
    known_mask = torch.zeros_like(latents)
    for name in codec_names:
        known_mask[:, generator.recipe.latent_spans[name]] = 1
    return known_mask


def set_lesion_areas(condition: Condition, lesion_masks: Tensor) -> Condition:
    """Return `condition` with the lesion areas of `lesion_masks` (batch, 2, size, size)."""
    assert condition.context is not None
    glare = condition.context[:, :-LESION_CHANNEL_COUNT]
    return condition._replace(context=torch.cat([glare, measure_lesion_areas(lesion_masks)], 1))


@torch.no_grad()
def render_masks(
    generator: ImageGenerator, requests: Sequence[SampleRequest], masks: ImageBatch
) -> ImageBatch:
    """Generate an image for each given vessel or lesion mask.

    Args:
        generator: A model that can inpaint or, for vessel masks, a cascade.
        requests: The severities and seeds.
        masks: One kind of mask at any resolution, and the apertures. The pixels are ignored.
    """
    recipe, device = generator.recipe, generator.device_context.device
    masks = masks.to(device).resize(recipe.size)
    acquisition, _ = generator.sample_acquisition(requests)
    acquisition, fov_masks = replace(acquisition, apertures=masks.apertures), masks.get_fov_masks()
    if masks.vessel_masks is not None:
        disc_positions = locate_discs_in_masks(masks.vessel_masks, fov_masks).cpu()
        acquisition = replace(acquisition, disc_positions=disc_positions)
    condition = generator.sample_condition(requests, acquisition, fov_masks)
    if masks.lesion_masks is not None:
        condition = set_lesion_areas(condition, masks.lesion_masks)
    latents = generator.encode_images(_add_empty_masks(generator, masks))
    seeds = [request.noise_seed for request in requests]
    if not recipe.is_cascade:
        name = "lesion_autoencoder" if masks.vessel_masks is None else "mask_autoencoder"
        known_mask = build_known_mask(generator, latents, name)
        latents = complete_latents(generator, condition, latents, known_mask, seeds)
        return generator.render(acquisition, fov_masks, latents)
    _, vessel_latents = generator.split_latents(latents)
    noise, _ = generator.split_latents(generator.sample_noise(seeds))
    predict = generator.build_predictor(condition, recipe.sampling, vessel_latents=vessel_latents)
    latents = generator.solve_latents(predict, noise)
    return generator.render(acquisition, fov_masks, latents, vessel_latents)


def _add_empty_masks(generator: ImageGenerator, masks: ImageBatch) -> ImageBatch:
    """Fill in the masks that the codec requires and `masks` lacks."""
    empty = torch.zeros_like(masks.get_fov_masks())
    if generator.recipe.pairs and masks.vessel_masks is None:
        masks = replace(masks, vessel_masks=empty)
    if generator.recipe.has_lesions and masks.lesion_masks is None:
        masks = replace(masks, lesion_masks=empty.repeat(1, LESION_CHANNEL_COUNT, 1, 1))
    return masks
