"""Chooses a recipe from the options, and restricts it to what the data supports."""

import math

from ..config.components import AutoencoderConfig
from ..config.overrides import Overrides
from ..config.recipe import Recipe
from ..datasets.lesion_masks import find_annotated_rows
from ..datasets.prepared import PreparedDataset
from ..datasets.vessel_pairs import VesselPairDataset
from ..ingest.pipeline import Resolutions
from ..runtime.device_choice import uses_cuda
from ..runtime.errors import UserError
from ..runtime.logging import log_info
from ..runtime.paths import PathLike
from ..storage.recipe_files import load_recipe
from ..storage.starter import read_starter_manifest

# With fewer training pairs, none can be held out.
_MIN_PAIR_COUNT = 4
_FULL_WIDTH_KEY, _WIDTH_MULTIPLE = "denoiser.full_width_images", 32


def select_recipe(
    name: PathLike | None, shrink: bool, minutes: float | None, overrides: Overrides
) -> Recipe:
    """Load recipe `name` (by default `gpu` with CUDA, else `cpu`) and apply the other options."""
    recipe = load_recipe(name or ("gpu" if uses_cuda() else "cpu"), shrink)
    selected = apply_recipe_options(recipe, minutes, overrides)
    if selected.denoiser.shape != recipe.denoiser.shape and _FULL_WIDTH_KEY not in overrides:
        return selected.with_overrides({_FULL_WIDTH_KEY: None})  # An explicit shape is final.
    return selected


def apply_recipe_options(recipe: Recipe, minutes: float | None, overrides: Overrides) -> Recipe:
    """Apply `--minutes` and `--set`. Counts in `overrides` take precedence over the time budget.

    Raises:
        UserError: If `minutes` is not positive and finite, or an override is invalid.
    """
    if minutes is not None:
        if not 0 < minutes < math.inf:
            raise UserError(f"--minutes must be greater than 0 and finite, got {minutes:g}.")
        # The overrides apply first too, because they may enable a component.
        recipe = recipe.with_overrides(overrides).with_time_budget(minutes)
    return recipe.with_overrides(overrides)


def get_required_resolutions(recipe: Recipe) -> Resolutions:
    """Return the resolutions at which to prepare data for `recipe`."""
    mask_sizes = [section.size for section in (recipe.pairs, recipe.lesion_segmenter) if section]
    return Resolutions(recipe.size, max([recipe.size, *mask_sizes]))


def adopt_classes(recipe: Recipe, dataset: PreparedDataset) -> Recipe:
    """Return `recipe` with the label scale of `dataset`, if that has graded training images."""
    if not any(dataset.manifest.counts["train"]):
        return recipe
    return recipe.with_overrides({"classes": list(dataset.classes)})


def _resolve_lesions(recipe: Recipe, dataset: PreparedDataset) -> Recipe:
    if recipe.lesion_segmenter is None:
        return recipe
    is_training = ~dataset.get_held_out_mask(recipe.validation_fraction)
    mask_count = int((find_annotated_rows(dataset) & is_training).sum())
    has_masks = mask_count >= _MIN_PAIR_COUNT
    starter_config = read_starter_manifest().recipe.lesion_segmenter
    # Its labels are those of diabetic retinopathy, and grade 0 is needed to tell healthy eyes.
    is_retinopathy = (
        recipe.is_graded and recipe.classes.is_icdr and any(dataset.manifest.counts["train"])
    )
    can_copy = starter_config is not None and recipe.pretrained and is_retinopathy
    if not (has_masks or can_copy) or (recipe.is_cascade and dataset.manifest.pairs):
        if mask_count:
            log_info(
                "The model will generate no lesion masks: that needs pairs.route=joint and at "
                f"least {_MIN_PAIR_COUNT} annotated training images, and there are {mask_count}."
            )
        return recipe.without_lesions()
    _check_downsampling_factor(recipe, "lesion_autoencoder", recipe.lesion_autoencoder)
    if starter_config and (recipe.lesion_segmenter.from_starter or not has_masks):
        log_info("The starter's lesion segmenter will label the photographs.")
        section = starter_config.model_dump(mode="json") | {"from_starter": True}
        return recipe.with_overrides({"lesion_segmenter": section})
    size = min(recipe.lesion_segmenter.size, dataset.resolution)
    return recipe.with_overrides({"lesion_segmenter.size": size})


def _scale_denoiser(recipe: Recipe, image_count: int) -> Recipe:
    """Narrow the U-Net for a small data set, which a wide one would memorize."""
    config = recipe.denoiser
    if config.full_width_images is None or config.shape.kind != "unet":
        return recipe
    scale = min(image_count / config.full_width_images, 1) ** (1 / 3)
    widths = [
        min(math.ceil(scale * width / _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE, width)
        for width in config.shape.widths
    ]
    return recipe.with_overrides({"denoiser.shape.widths": widths, _FULL_WIDTH_KEY: None})


def _check_downsampling_factor(recipe: Recipe, name: str, config: AutoencoderConfig | None) -> None:
    if (config.shape.downsampling_factor if config else 1) != recipe.latent_factor:
        raise UserError(
            f"The autoencoder and the {name} must have the same downsampling factor; "
            "give them the same shape.patch_size and the same number of shape.widths."
        )


def resolve_recipe(recipe: Recipe, dataset: PreparedDataset) -> Recipe:
    """Disable the components for which `dataset` lacks grades, masks or resolution.

    Raises:
        UserError: If nothing trainable would remain, or there are too few masks.
    """
    manifest, recipe = dataset.manifest, _resolve_lesions(adopt_classes(recipe, dataset), dataset)
    recipe = _scale_denoiser(recipe, dataset.get_split_size())
    if recipe.pairs is None or not (manifest.pairs or {}).get("train"):
        if recipe.pairs and not recipe.is_graded:
            raise UserError(
                f"The {recipe.name} recipe needs vessel masks, and {dataset.path} has none to "
                "train on; add a vessel dataset, such as DRIVE, to the sources."
            )
        return recipe.without_pairs()

    _check_downsampling_factor(recipe, "mask_autoencoder", recipe.mask_autoencoder)
    if recipe.is_graded and not any(manifest.counts["train"]):
        log_info("No training photograph has a grade, so the model will generate ungraded pairs.")
        recipe = recipe.with_overrides({"grader": None, "discriminator": None})
    requested_resolution = recipe.get_pairs().size
    # Each upscaler stage doubles, so use the largest power of two that recipe and data allow.
    max_scale = max(min(requested_resolution, dataset.resolution) // recipe.size, 1)
    resolution = recipe.size << (max_scale.bit_length() - 1)
    pairs = VesselPairDataset(dataset, resolution)
    is_training = ~dataset.get_held_out_mask(recipe.validation_fraction)
    if (mask_count := int((pairs.is_annotated & is_training).sum())) < _MIN_PAIR_COUNT:
        raise UserError(
            f"{mask_count} vessel masks are too few to train a segmenter; add more, to at least "
            f"{2 * _MIN_PAIR_COUNT}, or add --set pairs=null."
        )
    overrides: dict[str, int | None] = {"pairs.size": resolution}
    if recipe.upscaler and (
        resolution == recipe.size
        or (pairs.is_high_resolution & is_training).sum() < _MIN_PAIR_COUNT
    ):
        if requested_resolution > recipe.size:
            log_info(
                f"Too few prepared photographs have a resolution of {requested_resolution} px, "
                "so the model will have no upscaler."
            )
        overrides |= {"upscaler": None, "mask_upscaler": None}
    return recipe.with_overrides(overrides)
