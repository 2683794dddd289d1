"""Rejection sampling in memory: generate and filter until every row has an accepted image."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import NamedTuple, Self

import numpy as np
import torch

from ..filters.pipeline import FilterDecision, FilterPipeline
from ..filters.statistics import FilterStatistics
from ..model.checkpoint import Checkpoint
from ..model.generator import Eye, ImageGenerator, SampleRequest
from ..model.super_resolution import SuperResolver
from ..runtime.errors import UserError
from ..runtime.logging import log_info
from ..runtime.profiling import time_section
from ..storage.manifests import ModelManifest
from ..transforms.batch import ImageBatch
from .accepted import AcceptedBatch, AcceptedImage, Columns
from .mask_labelling import MaskLabeller
from .planning import build_request

# Sampling stops once a severity has used this many candidates, plus so many per accepted image.
_INITIAL_CANDIDATE_BUDGET = 150
_MAX_CANDIDATES_PER_IMAGE = 20

# The severity of each row, indexed by row number.
Severities = np.ndarray | Mapping[int, float]


class LowAcceptanceRateError(UserError):
    """The filters reject nearly every candidate of one severity."""


class Attempt(NamedTuple):
    """One candidate for a row. `number` counts the row's earlier, rejected candidates."""

    row: int
    severity: float
    number: int = 0


@dataclass
class RejectionSampler:
    """Samples accepted images. It writes no file and needs no workspace.

    A row's image is its first accepted attempt, so it depends only on `seed`, the row number and
    the severity, and not on other rows or on `batch_size`.

    Attributes:
        generator: Generates the candidates.
        filter_pipeline: Accepts or rejects them.
        seed: The set's seed.
        batch_size: Candidates per batch. It is halved whenever the GPU runs out of memory.
        resize: Brings accepted images to the output resolution, a cost that rejected ones skip.
        labeller: Gives accepted images their final masks.
        eye: The side of every image, or None for either.
        pairs: Whether accepted images keep their vessel masks.
        fill_batches: Whether a partial batch also runs its rows' next attempts, in case they are
            needed. On a GPU that is nearly free, and saves a series of small batches.
    """

    generator: ImageGenerator
    filter_pipeline: FilterPipeline
    seed: int
    batch_size: int
    resize: Callable[[ImageBatch], ImageBatch]
    labeller: MaskLabeller
    eye: Eye | None = None
    pairs: bool = False
    fill_batches: bool = False

    @classmethod
    def from_checkpoint(
        cls,
        checkpoint: Checkpoint,
        filter_pipeline: FilterPipeline,
        *,
        seed: int,
        pairs: bool,
        resolution: int,
        lesions: bool = False,
    ) -> Self:
        """Load a model's networks, to sample images (or `pairs`) of `resolution` pixels."""
        resize = partial(SuperResolver.from_checkpoint(checkpoint), resolution=resolution)
        generator, recipe = ImageGenerator.for_synthetic_set(checkpoint, pairs), checkpoint.recipe
        # The anatomy filters and the upscaler read the vessel mask.
        uses_vessels = pairs or recipe.filters.requires_vessels or resolution > recipe.size
        generator = replace(generator, codec_count=2 if recipe.pairs and uses_vessels else 1)
        labeller = MaskLabeller.load(checkpoint, vessels=pairs, lesions=lesions)
        sampler = cls(generator, filter_pipeline, seed, recipe.batch_size, resize, labeller)
        # Copy checks alone reject too little for later attempts to pay.
        is_selective = any(not x.is_copy_check for x in filter_pipeline.filters)
        fill_batches = checkpoint.device_context.is_cuda and is_selective
        return replace(sampler, pairs=pairs, fill_batches=fill_batches)

    @classmethod
    def load(
        cls,
        checkpoint: Checkpoint,
        manifest: ModelManifest,
        *,
        seed: int,
        pairs: bool,
        filtered: bool,
        resolution: int,
        lesions: bool = False,
    ) -> Self:
        """Load the sampler of `generate` and `FundusPipeline`, with the model's own filters.

        Args:
            checkpoint: The model's networks and sampling settings.
            manifest: Supplies the calibrated thresholds.
            seed: The set's seed.
            pairs: Whether the output keeps the vessel masks, so that all pair filters apply.
            filtered: If False, only the copy checks run.
            resolution: The output resolution in pixels.
            lesions: Whether the output keeps the lesion masks.
        """
        filter_pipeline = FilterPipeline.load(
            checkpoint, manifest, quality=filtered, pairs=pairs, generated=True
        )
        return cls.from_checkpoint(
            checkpoint,
            filter_pipeline,
            seed=seed,
            pairs=pairs,
            resolution=resolution,
            lesions=lesions,
        )

    def warm_up(self, severity: float) -> None:
        """Run and discard one batch, so that later timings exclude kernel compilation."""
        self.run_attempts(
            [Attempt(r, severity) for r in range(self.batch_size)], FilterStatistics()
        )

    def sample(
        self, rows: Iterable[int], severities: Severities, statistics: FilterStatistics
    ) -> Iterator[AcceptedImage]:
        """Like `sample_batches`, but yield single images on the host."""
        for batch in self.sample_batches(rows, severities, statistics):
            yield from batch.to_host()

    def sample_batches(
        self, rows: Iterable[int], severities: Severities, statistics: FilterStatistics
    ) -> Iterator[AcceptedBatch]:
        """Yield one image for each of `rows`, in the order in which they are accepted.

        Args:
            rows: The row numbers to sample.
            severities: The target severity of each row, indexed by row number.
            statistics: Updated in place with every candidate's outcome.

        Raises:
            LowAcceptanceRateError: If under about 5% of one severity's candidates are accepted.
        """
        pending = deque(Attempt(row, float(severities[row])) for row in rows)
        while pending:
            attempts = [pending.popleft() for _ in range(min(self.batch_size, len(pending)))]
            if self.fill_batches:
                attempts = _add_later_attempts(attempts, self.batch_size)
            accepted, retries = self.run_attempts(attempts, statistics)
            pending += retries
            for severity in dict.fromkeys(retry.severity for retry in retries):
                check_acceptance_rate(statistics, severity)
            if accepted:
                yield accepted

    def run_attempts(
        self, attempts: Sequence[Attempt], statistics: FilterStatistics
    ) -> tuple[AcceptedBatch | None, list[Attempt]]:
        """Generate, filter and resize one batch.

        Returns:
            The accepted images, if any, and the next attempts of the other rows.
        """
        requests = [build_request(self.seed, *attempt, self.eye) for attempt in attempts]
        images, decisions = self._sample_candidates([a.row for a in attempts], requests)
        # By row: the index of its accepted candidate, or else its next attempt.
        accepted: dict[int, int] = {}
        retries = {attempt.row: attempt for attempt in reversed(attempts)}
        for index, (attempt, decision) in enumerate(zip(attempts, decisions, strict=False)):
            if attempt.row in accepted:
                continue
            statistics.record(attempt.severity, decision.rejection_reasons)
            retries[attempt.row] = attempt._replace(number=attempt.number + 1)
            if decision.is_accepted:
                accepted[attempt.row] = index
        next_attempts = [retries[row] for row in sorted(retries.keys() - accepted.keys())]
        if not accepted:
            return None, next_attempts
        rows, indices = [*accepted], [*accepted.values()]
        laterality: Columns = {"laterality": self.eye} if self.eye else {}
        columns = [
            {
                "severity": requests[i].severity,
                "seed": requests[i].noise_seed,
                **laterality,
                **decisions[i].scores,
            }
            for i in indices
        ]
        severities = [requests[i].severity for i in indices]
        images = self.finish_images(rows, images.select(torch.tensor(indices)), severities)
        clean_masks = self.labeller.predict_vessels is not None
        return AcceptedBatch(rows, images, columns, clean_masks), next_attempts

    def generate_candidates(
        self, rows: Sequence[int], requests: Sequence[SampleRequest]
    ) -> ImageBatch:
        """Return one unfiltered image for each of `rows`."""
        return self.generator(requests)

    def finish_images(
        self, rows: Sequence[int], images: ImageBatch, severities: Sequence[float]
    ) -> ImageBatch:
        """Return the accepted `images` of `rows` at the output resolution, with their masks."""
        with time_section("super_resolution"):  # Upscalers also read the vessel mask.
            images = self.labeller(self.resize(images), severities)
        return images if self.pairs else replace(images, vessel_masks=None)

    def _sample_candidates(
        self, rows: Sequence[int], requests: Sequence[SampleRequest]
    ) -> tuple[ImageBatch, list[FilterDecision]]:
        """Generate and filter as many of `requests`, from the first, as fit in memory."""
        while True:
            requests = requests[: self.batch_size]
            try:
                images = self.generate_candidates(rows[: len(requests)], requests)
                severities = [request.severity for request in requests]
                with time_section("filters"):
                    return images, self.filter_pipeline.apply(images, severities)
            except torch.OutOfMemoryError:
                if len(requests) == 1:
                    raise
            self.batch_size = len(requests) // 2
            log_info(f"Reduced the batch size to {self.batch_size} to fit the GPU's memory")


def _add_later_attempts(attempts: Sequence[Attempt], batch_size: int) -> list[Attempt]:
    """Return `attempts`, followed by their successors in order, up to `batch_size`."""
    later = (a._replace(number=a.number + n) for n in range(batch_size) for a in attempts)
    return [*islice(later, batch_size)]


def check_acceptance_rate(statistics: FilterStatistics, severity: float) -> None:
    """Raise `LowAcceptanceRateError` if `severity` has used up its budget of candidates."""
    candidate_count, accepted_count = statistics.candidates[severity], statistics.accepted[severity]
    if candidate_count < _INITIAL_CANDIDATE_BUDGET + _MAX_CANDIDATES_PER_IMAGE * accepted_count:
        return
    [(filter_name, rejected_count)] = statistics.rejections[severity].most_common(1)
    remedy = (
        "The model repeats its training images; train it on more of them or for less time."
        if filter_name.endswith("copies")
        else "Train the model for longer, or pass --no-filter to skip the quality filters."
    )
    raise LowAcceptanceRateError(
        f"Acceptance rate for stage {severity:g} is {accepted_count / candidate_count:.0%} "
        f"({accepted_count} of {candidate_count} candidates); the `{filter_name}` filter rejected "
        f"{rejected_count}. {remedy}"
    )
