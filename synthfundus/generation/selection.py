"""Filtering the images of an existing set, and rebalancing those that pass."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

from ..datasets.images import collate_images
from ..datasets.sources import ImageSource
from ..filters.pipeline import FilterPipeline
from ..filters.statistics import FilterStatistics, GradeCounts
from ..model.checkpoint import Checkpoint
from ..runtime.errors import UserError
from ..runtime.logging import track_progress

# The rejection reasons of an image whose pixels occur earlier in the same set, and of one that
# `evaluate` found to be a copy.
_DUPLICATE, _KNOWN_COPY = "repeat", "known_copy"


class SelectedImage(NamedTuple):
    """An image that passed the filters: its row in the source, and its scores by column."""

    row: int
    grade: int
    scores: dict[str, float]


def filter_source(
    source: ImageSource, filter_pipeline: FilterPipeline, checkpoint: Checkpoint
) -> tuple[list[SelectedImage], GradeCounts]:
    """Apply `filter_pipeline` to every image of `source`, and reject duplicates and known copies.

    Returns:
        The images that passed, in the source's order, and the counts of all outcomes.

    Raises:
        UserError: If the source contains a counterfactual.
    """
    passed, statistics, digest_counts = [], FilterStatistics(), Counter[bytes]()
    findings = source.manifest.copy_findings if source.manifest else []
    copy_rows = {row for finding in findings for row in finding.rows or ()}
    images = source.iter_images(checkpoint.recipe.size)
    with track_progress("Scoring") as update_progress:
        for batch in batched(images, checkpoint.recipe.batch_size):
            is_duplicate = []
            for image in batch:
                if image.is_counterfactual:
                    raise UserError(
                        f"{source.get_name(image.index)} in {source.path} is a counterfactual, "
                        "which shows a real person's eye; remove all counterfactuals."
                    )
                digest = hashlib.sha256(image.pixels.tobytes()).digest()
                digest_counts[digest] += 1
                is_duplicate.append(digest_counts[digest] > 1)
            candidates = collate_images(batch, checkpoint.device_context.device)
            severities = [image.columns.get("severity", 0.0) for image in batch]
            is_copy = [image.index in copy_rows for image in batch]
            exclusions = {_DUPLICATE: is_duplicate, _KNOWN_COPY: is_copy}
            decisions = filter_pipeline.apply(candidates, severities, exclusions)
            for severity, decision in zip(severities, decisions, strict=True):
                statistics.record(severity, decision.rejection_reasons)
            passed += [
                SelectedImage(image.index, image.grade, decision.scores)
                for image, decision in zip(batch, decisions, strict=True)
                if decision.is_accepted
            ]
            update_progress(batch[-1].index + 1, sum(source.grade_counts))
    reasons = [*filter_pipeline.thresholds, _DUPLICATE, *([_KNOWN_COPY] if copy_rows else [])]
    return passed, statistics.count_by_grade(
        reasons, len(source.classes) if source.has_grades else 1
    )


def compute_balanced_counts(weights: Sequence[int], max_counts: Sequence[int]) -> list[int]:
    """Return the largest counts within `max_counts` that are proportional to `weights`."""
    scale = min(count / weight for count, weight in zip(max_counts, weights, strict=True) if weight)
    return [round(scale * weight) for weight in weights]


def rebalance_images(
    images: Sequence[SelectedImage], weights: Sequence[int]
) -> list[SelectedImage]:
    """Keep as many `images` as possible with grade counts proportional to `weights`.

    The earliest are kept, not the best: keeping only the clearest cases would make a set too easy.
    """
    remaining = compute_balanced_counts(weights, count_grades(images, len(weights)))
    kept = []
    for image in images:
        if remaining[image.grade] > 0:
            remaining[image.grade] -= 1
            kept.append(image)
    return kept


def count_grades(images: Sequence[SelectedImage], grade_count: int) -> list[int]:
    """Return the number of `images` in each of the first `grade_count` grades."""
    return [sum(image.grade == grade for image in images) for grade in range(grade_count)]
