"""Planning a set: its resolution and splits, and the severity and seeds of every row."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np

from ..config.recipe import Recipe
from ..datasets.mixing import DEFAULT_SYNTHETIC_FRACTION
from ..ingest.preprocessing import VALID_RESOLUTIONS
from ..model.generator import Eye, SampleRequest
from ..runtime.errors import UserError
from ..runtime.grades import LabelScale
from ..runtime.logging import log_info
from ..runtime.seeding import derive_seed
from ..storage.shards import SPLITS
from ..transforms.normalization import NORMALIZATIONS

DEFAULT_COUNT = 1000
# 8,000 shards, within the 10,000 files that the Hub allows in a directory.
MAX_IMAGE_COUNT = 4_000_000
# A row keeps its acquisition parameters across retries, or the filters could correlate them with
# the grade again. It resamples them only this rarely, in case they cause the rejections.
ATTEMPTS_PER_ACQUISITION = 12

# Severity -> image count.
Quotas = dict[float, int]


def validate_image_count(count: int, option: str = "--n") -> None:
    """Raise a `UserError` that names `option` unless `count` is a valid size for a set."""
    if not 1 <= count <= MAX_IMAGE_COUNT:
        raise UserError(f"{option} must be between 1 and {MAX_IMAGE_COUNT:,}, got {count}.")


def validate_pair_support(recipe: Recipe, model_directory: Path, pairs: bool) -> None:
    """Raise a `UserError` if `pairs` are requested from a model that generates no masks."""
    if pairs and recipe.pairs is None:
        raise UserError(
            f"--pairs needs a model of vessel masks, as does --masks vessels, and "
            f"{model_directory} is not one; train a model on sources that include pairs, "
            "such as DRIVE."
        )


def parse_masks(masks: str | Sequence[str] | None) -> set[str]:
    """Parse `--masks`: text such as "vessels,lesions", or a sequence of those names.

    Raises:
        UserError: If it names another kind of mask.
    """
    kinds = {kind.strip() for kind in (masks.split(",") if isinstance(masks, str) else masks or ())}
    if not kinds <= {"vessels", "lesions"}:
        raise UserError(f"--masks must be vessels, lesions or vessels,lesions, got {masks!r}.")
    return kinds


def validate_lesion_support(recipe: Recipe, model_directory: Path, lesions: bool) -> None:
    """Raise a `UserError` if `lesions` are requested from a model that generates no such masks."""
    if lesions and not recipe.has_lesions:
        raise UserError(
            f"--masks lesions needs a model of lesion masks, and {model_directory} is not one; "
            "train a model on sources that include them, such as IDRiD's segmentation set."
        )


def validate_eye(recipe: Recipe, eye: Eye | None) -> None:
    """Raise a `UserError` unless `eye` is None, or a side that the model can generate."""
    if eye is not None and eye not in get_args(Eye):
        raise UserError(f"--eye must be left or right, got {eye!r}.")
    if eye and not NORMALIZATIONS[recipe.form].removes_acquisition:
        raise UserError(
            f"--eye {eye} needs a model that is conditioned on the optic disc's position, and "
            f"those of the {recipe.name} recipe (form: {recipe.form}) are not."
        )


def validate_resolution(resolution: int | None, option: str = "--size") -> None:
    """Raise a `UserError` that names `option` unless `resolution` is None or in range."""
    if resolution is not None and resolution not in VALID_RESOLUTIONS:
        low, high = VALID_RESOLUTIONS[0], VALID_RESOLUTIONS[-1]
        raise UserError(f"{option} must be between {low} and {high} pixels, got {resolution}.")


def resolve_output_resolution(recipe: Recipe, requested: int | None) -> int:
    """Return the resolution of a set: `requested`, or else the recipe's default.

    Raises:
        UserError: If `requested` is out of range.
    """
    validate_resolution(requested)
    pairs = recipe.pairs
    max_trained = pairs.size if pairs and recipe.upscaler else recipe.size
    resolution = requested or min((pairs and pairs.output_size) or recipe.size, max_trained)
    if resolution > max_trained:
        log_info(f"The model generates detail up to {max_trained} px; larger images are resampled.")
    return resolution


def allocate_quotas(count: int, severity: float | None, classes: LabelScale) -> Quotas:
    """Give all `count` images to one `severity`, or with None spread them over the grades."""
    if severity is not None:
        return {severity: count}
    return {float(grade): len(range(grade, count, len(classes))) for grade in classes.grades}


def parse_counts(counts: str | Mapping[Any, int], classes: LabelScale) -> Quotas:
    """Parse `--counts`: text such as "3=2000,4=5000", or a mapping from stage to image count.

    Raises:
        UserError: If an entry is malformed, a stage is repeated, or the total is out of range.
    """
    usage = f"--counts must have the form 3=2000,4=5000, with whole counts, got {counts!r}."
    if isinstance(counts, str):
        entries = [entry.partition("=")[::2] for entry in counts.split(",")]
    else:
        entries = [(str(stage), str(count)) for stage, count in counts.items()]
    quotas: Quotas = {}
    for stage, count in entries:
        if not count.strip().isdecimal():
            raise UserError(usage)
        severity = classes.parse_stage(stage.strip(), "--counts")
        if severity in quotas:
            raise UserError(f"--counts names stage {severity:g} twice, in {counts!r}.")
        quotas[severity] = int(count)
    validate_image_count(sum(quotas.values()), "The total of --counts")
    return {severity: count for severity, count in sorted(quotas.items()) if count}


def compute_top_up_quotas(grade_counts: Sequence[int]) -> Quotas:
    """Return equal quotas for the grades that occur in `grade_counts`.

    With every real grade oversampled to the largest, as `create_mixed_sampler` does, each quota is
    the default synthetic fraction of its grade.

    Raises:
        UserError: If all counts are zero.
    """
    if not any(grade_counts):
        raise UserError("--top-up needs data with graded training images; use --n instead.")
    ratio = DEFAULT_SYNTHETIC_FRACTION / (1 - DEFAULT_SYNTHETIC_FRACTION)
    quota = math.ceil(ratio * max(grade_counts))
    return {float(grade): quota for grade, count in enumerate(grade_counts) if count}


def allocate_splits(count: int, weights: Mapping[Any, int]) -> dict[str, int]:
    """Divide `count` rows among splits in proportion to `weights`. `train` gets the remainder."""
    total = sum(weights.values())
    held_out = {split: count * weights[split] // total for split in SPLITS[1:] if split in weights}
    counts = {"train": count - sum(held_out.values()), **held_out}
    return {split: row_count for split, row_count in counts.items() if row_count}


def plan_severities(quotas: Quotas) -> np.ndarray:
    """Return each row's severity, interleaved so that any range of rows has the set's mix."""
    counts = quotas.values()
    # A balanced set is round-robin, so that a larger one begins with the smaller one's images.
    round_robin = max(counts) - min(counts) <= 1
    positions = np.concatenate([np.arange(n) / (1 if round_robin else n or 1) for n in counts])
    return np.repeat(list(quotas), list(counts))[np.argsort(positions, kind="stable")]


def plan_balanced_severities(count: int, recipe: Recipe) -> np.ndarray:
    """Return the severities (count,) of a balanced set. Without grades, all are 0."""
    return plan_severities(
        allocate_quotas(count, None if recipe.is_graded else 0.0, recipe.classes)
    )


def build_request(
    seed: int, row: int, severity: float, attempt: int, eye: Eye | None = None
) -> SampleRequest:
    """Derive the seeds of one candidate. Changing a label here changes every generated image.

    They depend on `severity` and `eye`, so that sets that differ in those share no image.
    """
    labels = (seed, row, severity, eye) if eye else (seed, row, severity)
    return SampleRequest(
        severity,
        derive_seed("noise", *labels, attempt),
        derive_seed("shot", *labels, attempt // ATTEMPTS_PER_ACQUISITION),
        eye,
    )
