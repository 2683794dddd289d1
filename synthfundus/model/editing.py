"""Counterfactual editing: one real eye at other severities."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..diffusion.guidance import build_editing_predictor
from ..diffusion.sampling import sample_latents
from ..transforms.acquisition import measure_acquisition
from ..transforms.batch import ImageBatch
from ..transforms.contrast import apply_gaussian_blur
from .generator import ImageGenerator

# Fractions of the width.
_ILLUMINATION_SIGMA, _LESION_SIGMA = 1 / 32, 1 / 72
# Lesions are sparse, so an edit is attenuated outside its strongest fraction of the image.
_EDITED_FRACTION = 0.2
_MAX_ATTEMPTS = 8


@torch.no_grad()
def edit_severity(
    generator: ImageGenerator,
    image: ImageBatch,
    source_severity: float,
    target_severities: Sequence[float],
    structure: Tensor | None,
    seed: int,
) -> ImageBatch:
    """Edit one image to each of several severities.

    Args:
        generator: The model, whose recipe's `editing` section applies.
        image: A batch of one image, with the masks from `attach_predicted_masks`.
        source_severity: The severity of `image`.
        target_severities: The severity of each result.
        structure: The structure embedding (1, width) of `image`, if the denoiser uses one.
        seed: The noise seed, which all results share.
    """
    recipe, count = generator.recipe, len(target_severities)
    editing, objective = recipe.editing, recipe.denoiser.build_objective()
    normalized, mean_colors = generator.normalization.normalize(image)
    clean, source_vessels = generator.split_latents(generator.encode_images(image))

    repeat = torch.zeros(count, dtype=torch.long)
    acquisition, fov_masks = measure_acquisition(image)[repeat], image.get_fov_masks()[repeat]
    noise, _ = generator.split_latents(generator.sample_noise([seed])[repeat])
    structures, vessels = (None if x is None else x[repeat] for x in (structure, source_vessels))

    def sample_edits(guidance: float) -> Tensor:
        overrides = editing.model_dump(include={"steps", "guidance_interval"})
        config = recipe.sampling.model_copy(update=overrides | {"guidance": guidance})
        target, source = (
            generator.build_predictor(
                generator.build_condition(levels, acquisition, fov_masks),
                config,
                structures,
                vessels,
            )
            for levels in (target_severities, [source_severity] * count)
        )
        anchor, endpoints = source if editing.anchored else None, (clean[repeat], noise)
        predict = build_editing_predictor(target, anchor, objective, endpoints, editing.start)
        return sample_latents(predict, objective, config, noise, clean[repeat])

    guidance = editing.guidance
    for _ in range(_MAX_ATTEMPTS):
        latents = sample_edits(guidance)
        latent_change = float((latents - clean).square().mean((1, 2, 3)).sqrt().max())
        if editing.max_latent_change is None or latent_change <= editing.max_latent_change:
            break
        # The reduction is bounded because the change grows much faster than the guidance scale.
        guidance *= max(0.9 * editing.max_latent_change / latent_change, 0.7)
    edited = generator.decode_latents(latents, vessels)[:, :3]
    if editing.anchored:
        # Only the difference is added to the photograph, which cancels the reconstruction error.
        difference = edited - generator.decode_latents(clean, source_vessels)[:, :3]
        is_worse = normalized.new_tensor([level > source_severity for level in target_severities])
        edited = normalized + _isolate_lesions(difference, normalized, is_worse)
    pixels = generator.normalization.denormalize(edited, mean_colors[repeat], fov_masks)
    return ImageBatch(pixels, image.apertures[repeat])


def _isolate_lesions(difference: Tensor, normalized: Tensor, is_worse: Tensor) -> Tensor:
    """Remove the illumination change, contrast loss and mottling that strong guidance adds."""
    difference, detail = (
        x - apply_gaussian_blur(x.contiguous(), _ILLUMINATION_SIGMA)
        for x in (difference, normalized)
    )
    # High grades are photographed through more haze, which must not fade the vessels. Towards a
    # lower grade, fading is how lesions are removed.
    covariance, variance = _average_locally(difference * detail), _average_locally(detail * detail)
    fading = (covariance / (variance + 0.05 * variance.mean())).clamp(max=0)
    difference = difference - is_worse[:, None, None, None] * fading * detail
    strength = _average_locally(difference * difference).square()
    threshold = strength.flatten(1).quantile(1 - _EDITED_FRACTION, 1)[:, None, None, None]
    return difference * strength / (strength + threshold + 1e-12)


def _average_locally(products: Tensor) -> Tensor:
    return apply_gaussian_blur(products.sum(1, keepdim=True).contiguous(), _LESION_SIGMA)
