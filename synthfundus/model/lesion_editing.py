"""Editing a photograph's severity by inpainting lesions. All other pixels stay as they are."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from ..diffusion.guidance import build_guided_predictor
from ..networks.layers import apply_box_filter
from ..runtime.device import to_device
from ..runtime.seeding import derive_seed
from ..transforms.acquisition import AcquisitionParameters, measure_acquisition
from ..transforms.batch import ImageBatch
from ..transforms.pair_corruptions import compute_distance_maps
from .generator import ImageGenerator
from .inpainting import build_known_mask, complete_latents, set_lesion_areas
from .lesion_areas import to_pixel_counts

# Fractions of the image width. A segmenter misses a lesion's faint border, so the edit is wider.
_MARGIN, _FEATHER_WIDTH = 1 / 80, 1 / 50
# Guidance from the source's lesion mask towards the edited one makes added lesions distinct.
# Removal is unguided, because guidance would paint each removed lesion's negative.
_MASK_GUIDANCE = 1.7
# In FOV radii. No lesion is added on the optic disc.
_DISC_RADIUS = 0.2
_MIN_LESION_FRACTION = 0.25
# At a model's resolution, the typical lesions of the lowest grades are nearly invisible. Added
# lesions therefore come from a higher severity, and the fractions that are kept are raised.
_SEVERITY_OFFSET, _KEPT_FRACTION_EXPONENT = 0.5, 0.5


@torch.no_grad()
def edit_lesions(
    generator: ImageGenerator, image: ImageBatch, source_severity: float, seed: int
) -> ImageBatch:
    """Edit one image to every grade. Each grade's lesions include those of the grade below.

    Only the lowest and the highest grade are inpainted. The others take their lesions' pixels from
    those two, so that a lesion looks the same in every grade that has it.

    Args:
        generator: A model that has lesion masks and can inpaint.
        image: A batch of one image, with the masks from `attach_predicted_masks`.
        source_severity: The severity of `image`.
        seed: The noise seed.

    Returns:
        One image for each grade, with its lesion mask.
    """
    assert image.lesion_masks is not None
    acquisition, grades = measure_acquisition(image), generator.recipe.classes.grades
    latents = generator.encode_images(image)
    kept = _keep_smallest_lesions(
        image.lesion_masks[0], _compute_kept_fractions(generator, source_severity)
    )
    added = torch.zeros_like(kept)
    if higher_grades := [grade for grade in grades if grade > source_severity]:
        sampled = _sample_lesions(generator, image, acquisition, latents, higher_grades, seed)
        added[higher_grades[0] :] = sampled.cummax(0).values
    masks = torch.maximum(kept, added)
    changes = ((masks - image.lesion_masks).abs().amax(1, keepdim=True) > 0.1).float()

    inpaint = partial(_inpaint, generator, image, acquisition, latents, seed)
    healthy = inpaint(0, masks[:1], changes[:1], 1)
    diseased = inpaint(grades[-1], masks[-1:], changes[-1:], _MASK_GUIDANCE)
    decoded = torch.cat([diseased if grade > source_severity else healthy for grade in grades])

    repeat = torch.zeros(len(grades), dtype=torch.long)
    margin, feather = (round(x * image.resolution) for x in (_MARGIN, _FEATHER_WIDTH))
    fov_masks = image.get_fov_masks()
    alpha = apply_box_filter(_dilate(changes, margin), feather | 1) * fov_masks
    if image.vessel_masks is not None:
        alpha = alpha * (1 - apply_box_filter(_dilate(image.vessel_masks, 1), 3))
    normalized, mean_colors = generator.normalization.normalize(image)
    pixels = generator.normalization.denormalize(
        torch.lerp(normalized, decoded, alpha), mean_colors[repeat], fov_masks[repeat]
    )
    pixels = pixels.where(alpha.movedim(1, 3) > 0, image.pixels)
    return replace(image.select(repeat), pixels=pixels, lesion_masks=masks)


def _inpaint(
    generator: ImageGenerator,
    image: ImageBatch,
    acquisition: AcquisitionParameters,
    source_latents: Tensor,
    seed: int,
    grade: int,
    lesion_masks: Tensor,
    changes: Tensor,
    guidance: float,
) -> Tensor:
    """Regenerate `image` around `changes` to have `lesion_masks`, as a normalized image."""
    if not changes.any():
        return generator.normalization.normalize(image)[0]
    recipe = generator.recipe
    latents = generator.encode_images(replace(image, lesion_masks=lesion_masks))
    known_mask = build_known_mask(generator, latents, *recipe.codec_component_names)
    # The neighbouring cells also encode a lesion, and would restore a removed one.
    radius = round(_MARGIN * image.resolution) + recipe.latent_factor // 2
    holes = F.max_pool2d(_dilate(changes, radius), recipe.latent_factor)
    known_mask[:, recipe.latent_spans["autoencoder"]] = 1 - holes
    condition = generator.build_condition([grade], acquisition, image.get_fov_masks())
    condition = set_lesion_areas(condition, lesion_masks)._replace(known_mask=known_mask)
    source, target = (condition._replace(known_latents=x) for x in (source_latents, latents))
    bind = partial(generator.bind_condition, generator.denoiser)
    predict = build_guided_predictor(bind(source), [(bind(target), guidance)])
    sampled = generator.solve_latents(predict, generator.sample_noise([seed]))
    return replace(generator, codec_count=1).decode_latents(target.insert_known_latents(sampled))


def _sample_lesions(
    generator: ImageGenerator,
    image: ImageBatch,
    acquisition: AcquisitionParameters,
    latents: Tensor,
    grades: list[int],
    seed: int,
) -> Tensor:
    """Sample lesion masks (grades, 2, size, size) that suit the vessels of `image`."""
    repeat = torch.zeros(len(grades), dtype=torch.long)
    acquisition, fov_masks, latents = (
        acquisition[repeat],
        image.get_fov_masks()[repeat],
        latents[repeat],
    )
    given_names = ["mask_autoencoder"] if generator.recipe.pairs else []
    known_mask = build_known_mask(generator, latents, *given_names)
    severities = [min(grade + _SEVERITY_OFFSET, grades[-1]) for grade in grades]
    condition = generator.build_condition(severities, acquisition, fov_masks)
    seeds = [derive_seed(seed, grade) for grade in grades]
    latents = complete_latents(generator, condition, latents, known_mask, seeds)
    masks = generator.render(acquisition, fov_masks, latents).lesion_masks
    assert masks is not None
    disc_positions = to_device(acquisition.disc_positions, masks.device)
    is_off_disc = compute_distance_maps(disc_positions, image.resolution) > _DISC_RADIUS
    if image.vessel_masks is not None:
        masks = masks * (1 - _dilate(image.vessel_masks, 1))
    return masks * (masks > _MIN_LESION_FRACTION) * is_off_disc


def _compute_kept_fractions(generator: ImageGenerator, source_severity: float) -> Tensor:
    """Return the fraction (grades, 2) of the source's lesion areas that each grade keeps."""
    moments = generator.statistics.lesion_area_moments
    assert moments is not None
    areas = to_pixel_counts(moments[:, 0]).cummax(0).values
    fractions = areas / areas[int(np.ceil(source_severity))].clamp(min=1)
    fractions = fractions**_KEPT_FRACTION_EXPONENT
    return fractions.where(torch.arange(len(areas))[:, None] < source_severity, 1)


def _keep_smallest_lesions(lesion_mask: Tensor, fractions: Tensor) -> Tensor:
    """Return copies (count, 2, size, size) of a mask that keep `fractions` (count, 2) of it."""
    quantiles = []
    for channel in (lesion_mask > 0).cpu().numpy():
        labels, _ = ndimage.label(channel, np.ones((3, 3)))
        areas = np.bincount(labels.ravel())
        areas[0] = 0
        order = areas.argsort(kind="stable")
        cumulative_areas = areas[order].cumsum()[order.argsort()]
        quantiles.append(cumulative_areas[labels] / max(areas.sum(), 1))
    is_kept = torch.from_numpy(np.stack(quantiles)) <= fractions[..., None, None]
    return lesion_mask * is_kept.to(lesion_mask.device)


def _dilate(masks: Tensor, radius: int) -> Tensor:
    return (apply_box_filter(masks, 2 * radius + 1) > 0).float()
