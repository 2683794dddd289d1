"""The `Filter` base class and the inputs of its methods."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..config.recipe import Recipe
from ..datasets.fundus_dataset import compute_balanced_weights
from ..model.checkpoint import Checkpoint
from ..model.components import load_grader
from ..transforms.batch import ImageBatch
from ..transforms.contrast import normalize_contrast
from ..transforms.normalization import ContrastNormalization
from .grader_inference import GraderInference, GraderOutput


@dataclass(frozen=True)
class FilterContext:
    """What decides which filters apply, and what they are built from.

    Attributes:
        checkpoint: The model that supplies the networks and the copy indexes.
        quality: If False, only the copy checks run. Nothing disables those.
        pairs: Whether the output set keeps each image's vessel mask.
        generated: Whether `checkpoint` has just generated the images. Those of a pair model then
            have vessel masks, even if the output set drops them.
        graded: Whether each image has a target severity.
        extra_descriptors: Image descriptors to search in addition to the model's copy index.
        extra_mask_descriptors: Likewise for the index of vessel masks.
    """

    checkpoint: Checkpoint
    quality: bool = True
    pairs: bool = False
    generated: bool = False
    graded: bool = True
    extra_descriptors: Sequence[Tensor] = ()
    extra_mask_descriptors: Sequence[Tensor] = ()

    @property
    def recipe(self) -> Recipe:
        return self.checkpoint.recipe

    @property
    def has_grader(self) -> bool:
        """Whether the images have target severities, and the model a grader to predict them."""
        return self.graded and self.recipe.is_graded

    @cached_property
    def grader(self) -> GraderInference:
        """The model's grader, loaded on first use."""
        checkpoint = self.checkpoint
        return GraderInference(
            load_grader(checkpoint), checkpoint.normalization, checkpoint.device_context
        )


class CandidateBatch:
    """Images to score, with the intermediate results that several filters share.

    Attributes:
        images: The candidates, at the model's resolution.
        severities: Their target severities (batch,), on the same device.
    """

    def __init__(self, images: ImageBatch, severities: Tensor) -> None:
        self.images, self.severities = images, severities
        self._contrast_normalized: Tensor | None = None
        self._grader_output: GraderOutput | None = None

    @property
    def contrast_normalized(self) -> Tensor:
        """The images (batch, 3, height, width) after `normalize_contrast`."""
        if self._contrast_normalized is None:
            self._contrast_normalized = normalize_contrast(self.images)[0]
        return self._contrast_normalized

    def select(self, mask: Tensor) -> "CandidateBatch":
        """Return the candidates in the boolean `mask`, with their intermediate results."""
        selected = CandidateBatch(self.images.select(mask), self.severities[mask])
        if self._contrast_normalized is not None:
            selected._contrast_normalized = self._contrast_normalized[mask]
        if self._grader_output is not None:
            selected._grader_output = GraderOutput(*(x[mask] for x in self._grader_output))
        return selected

    def get_grader_output(self, grader: GraderInference) -> GraderOutput:
        """Return the output of the context's `grader`, which runs once for a batch."""
        if self._grader_output is None:
            if isinstance(grader.normalization, ContrastNormalization):
                self._grader_output = grader.predict_normalized(self.contrast_normalized)
            else:
                self._grader_output = grader(self.images)
        return self._grader_output


class CalibrationScores(NamedTuple):
    """One filter's scores, from which its threshold is selected.

    Attributes:
        clean: Scores (count,) of uncorrupted held-out photographs.
        grades: The grades (count,) of those photographs.
        generated: Discriminator scores of held-out generated images, for a graded model.
    """

    clean: Tensor
    grades: Tensor
    generated: Tensor | None = None


class Filter(ABC):
    """Gives each image a score, and rejects scores above a threshold that `train` calibrates.

    A subclass sets `name`, `column` and `description`, loads what it needs in `__init__`, and
    implements `compute_scores`. List it in `registry.FILTERS`, and calibration, `generate`,
    `filter` and the dataset card all use it. Models trained earlier have no threshold for it, and
    run without it.
    """

    name: ClassVar[str]
    """The key of its threshold and rejection counts, and its name in `--limit`."""
    column: ClassVar[str]
    """The column of a set that stores the score."""
    description: ClassVar[str]
    """The meaning of that column, for the dataset card."""
    is_copy_check: ClassVar[bool] = False
    """Whether it protects privacy, so that no option may disable or loosen it."""
    requires_pair_model: ClassVar[bool] = False
    """Whether it exists only for models with a `pairs` section, and is calibrated on pairs."""
    default_rejection_rate: ClassVar[float] = 0.01
    """The fraction of clean photographs that it may reject, if the recipe has no key `name`."""
    threshold_bounds: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    """The range to which the calibrated threshold is clamped."""

    def __init__(self, context: FilterContext) -> None:
        self.device_context = context.checkpoint.device_context

    @classmethod
    def is_applicable(cls, context: FilterContext) -> bool:
        """Return whether the model and the images have what this filter needs."""
        return True

    @abstractmethod
    def compute_scores(self, candidates: CandidateBatch) -> Tensor:
        """Return one score for each candidate (batch,), on its device. Higher is worse."""

    @classmethod
    def get_rejection_rate(cls, recipe: Recipe) -> float | None:
        """Return the fraction of clean photographs that it may reject, or None if disabled."""
        config = recipe.get_pairs().filters if cls.requires_pair_model else recipe.filters
        return config.model_dump().get(cls.name, cls.default_rejection_rate)

    @classmethod
    def select_threshold(cls, scores: CalibrationScores, recipe: Recipe) -> float:
        """Return the score that clean photographs exceed at the filter's rejection rate.

        Grades are weighted equally. Weighted by prevalence, healthy eyes would set a threshold
        that only the late grades exceed.
        """
        weights = compute_balanced_weights(scores.grades).double()
        threshold = compute_upper_quantile(
            scores.clean, cls.get_rejection_rate(recipe) or 0, weights
        )
        lower_bound, upper_bound = cls.threshold_bounds
        return min(max(threshold, lower_bound), upper_bound)


def compute_upper_quantile(values: Tensor, fraction: float, weights: Tensor | None = None) -> float:
    """Return the lowest of `values` (count,) with at most `fraction` of the weight above it."""
    weights = torch.ones(len(values)) if weights is None else weights
    order = values.argsort(descending=True)
    count_above = (weights[order].cumsum(0) <= fraction * weights.sum()).sum()
    return float(values[order[count_above.clamp(max=len(order) - 1)]])
