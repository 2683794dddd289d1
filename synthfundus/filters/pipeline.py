"""Applying a model's filters to batches of images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..model.checkpoint import Checkpoint
from ..runtime.device import to_device
from ..storage.manifests import ModelManifest
from ..transforms.batch import ImageBatch
from .base import CandidateBatch, Filter, FilterContext
from .grader_inference import GraderInference
from .registry import select_filter_classes

SOFT_LABEL_COLUMN = "expected_grade"

# Filter name -> one score for each image (count,).
Scores = dict[str, Tensor]


class FilterDecision(NamedTuple):
    """One image's scores by column, which are complete if it is accepted, and why it is not."""

    scores: dict[str, float]
    rejection_reasons: list[str]

    @property
    def is_accepted(self) -> bool:
        return not self.rejection_reasons


@dataclass(frozen=True)
class FilterPipeline:
    """A sequence of filters. `generate` and `filter` both call `apply`.

    Attributes:
        filters: In the order of evaluation.
        thresholds: By filter name.
        grader: If present, its expected grade is stored with each image as a soft label.
        short_circuit: Whether a candidate counts only under the first filter that it fails, which
            lets a CPU skip the others.
    """

    filters: list[Filter]
    thresholds: dict[str, float] = field(default_factory=dict)
    grader: GraderInference | None = None
    short_circuit: bool = False

    @classmethod
    def load(
        cls,
        checkpoint: Checkpoint,
        manifest: ModelManifest,
        *,
        quality: bool = True,
        pairs: bool = False,
        generated: bool = False,
        graded: bool = True,
        extra_descriptors: Sequence[Tensor] = (),
        extra_mask_descriptors: Sequence[Tensor] = (),
    ) -> Self:
        """Load a trained model's filters, with the thresholds in its `manifest`.

        The keyword arguments are the attributes of `FilterContext`.
        """
        context = FilterContext(
            checkpoint, quality, pairs, generated, graded, extra_descriptors, extra_mask_descriptors
        )
        calibrated = manifest.thresholds | (manifest.pairs.thresholds if manifest.pairs else {})
        filters = [
            filter_class(context)
            for filter_class in select_filter_classes(context)
            # A model has no threshold for a filter that was added after it was trained.
            if filter_class.name in calibrated or filter_class.is_copy_check
        ]
        thresholds = {f.name: calibrated[f.name] for f in filters}
        grader = context.grader if context.has_grader else None
        return cls(filters, thresholds, grader, short_circuit=generated)

    @classmethod
    def empty(cls) -> Self:
        """Return a pipeline that accepts every image."""
        return cls([])

    @property
    def columns(self) -> list[str]:
        """The keys of a decision's scores."""
        return [f.column for f in self.filters] + [SOFT_LABEL_COLUMN] * bool(self.grader)

    @torch.no_grad()
    def compute_scores(self, images: ImageBatch, severities: Tensor) -> Scores:
        """Return every filter's scores (batch,) on the CPU, given target `severities` (batch,)."""
        candidates = CandidateBatch(images, to_device(severities, images.pixels.device))
        return {f.name: f.compute_scores(candidates).cpu() for f in self.filters}

    def apply(
        self,
        images: ImageBatch,
        severities: Sequence[float],
        exclusions: Mapping[str, list[bool]] | None = None,
    ) -> list[FilterDecision]:
        """Score a batch, and accept or reject each image.

        Args:
            images: The candidates, at the model's resolution.
            severities: The target severity of each.
            exclusions: Rejection reason -> which images to reject, whatever their scores.

        Returns:
            One decision for each image.
        """
        table = self._compute_score_table(images, severities)
        scores = {f.name: table[row] for row, f in enumerate(self.filters)}
        failures = {n: f.tolist() for n, f in find_failures(scores, self.thresholds).items()}
        failures |= exclusions or {}
        columns, decisions = self.columns, []
        for index, values in enumerate(table.T.tolist()):
            reasons = [name for name, failed in failures.items() if failed[index]]
            reasons = reasons[:1] if self.short_circuit else reasons
            decisions.append(FilterDecision(dict(zip(columns, values, strict=True)), reasons))
        return decisions

    @torch.no_grad()
    def _compute_score_table(self, images: ImageBatch, severities: Sequence[float]) -> Tensor:
        """Return (columns, batch) on the CPU, in one transfer, with NaN for skipped scores."""
        device = images.pixels.device
        candidates = CandidateBatch(images, to_device(torch.tensor(severities), device))
        table = torch.full((len(self.columns), len(images)), torch.nan, device=device)
        indices = torch.arange(len(images), device=device)
        for row, image_filter in enumerate(self.filters):
            table[row, indices] = scores = image_filter.compute_scores(candidates).float()
            # A GPU scores every candidate, because dropping some would synchronize with the host.
            if self.short_circuit and device.type == "cpu":
                passed = scores <= self.thresholds[image_filter.name]
                if not passed.any():
                    return table
                if not passed.all():
                    candidates, indices = candidates.select(passed), indices[passed]
        if self.grader:
            table[-1, indices] = candidates.get_grader_output(self.grader).grades.float()
        return table.cpu()


def find_failures(scores: Scores, thresholds: Mapping[str, float]) -> dict[str, Tensor]:
    """Return, for each filter, a boolean mask of the images that it rejects. NaN is rejected."""
    return {name: ~(values <= thresholds[name]) for name, values in scores.items()}
