"""A model on one device, whose networks load on first use and then stay loaded."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..filters.grader_inference import GraderInference
from ..generation import planning
from ..generation.mask_rendering import MaskRenderer, open_given_masks, select_mask_kind
from ..generation.rejection_sampling import RejectionSampler
from ..ingest.given_masks import MaskInput
from ..model.checkpoint import Checkpoint
from ..model.components import load_grader, load_segmenter
from ..model.generator import Eye
from ..model.mask_prediction import MaskPredictor
from ..runtime.errors import UserError
from ..runtime.grades import UNGRADED, round_to_grade
from ..runtime.paths import PathLike
from ..storage.manifests import ModelManifest

Grade = float | str


class SamplerOptions(NamedTuple):
    """The arguments of a pipeline call that decide which networks and filters are loaded."""

    pairs: bool = False
    size: int | None = None
    no_filter: bool = False
    slow: bool = False
    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    lesions: bool = False

    def with_masks(self, masks: str | Sequence[str] | None) -> "SamplerOptions":
        """Return a copy that also requests the kinds in `masks`, as `generate --masks` does."""
        kinds = planning.parse_masks(masks)
        return self._replace(pairs=self.pairs or "vessels" in kinds, lesions="lesions" in kinds)


class LoadedModel:
    """The state that `FundusPipeline` and `SyntheticFundusDataset` share."""

    def __init__(self, checkpoint: Checkpoint, manifest: ModelManifest) -> None:
        self.checkpoint, self.manifest = checkpoint, manifest
        self._samplers: dict[SamplerOptions, RejectionSampler] = {}

    @cached_property
    def grader(self) -> GraderInference:
        """The grader. Raises `UserError` if the model has no grades."""
        checkpoint = self.checkpoint
        checkpoint.recipe.check_severities([])
        return GraderInference(
            load_grader(checkpoint), checkpoint.normalization, checkpoint.device_context
        )

    @cached_property
    def vessel_predictor(self) -> MaskPredictor:
        """The vessel segmenter. Raises `UserError` if the model has none."""
        if self.checkpoint.recipe.pairs is None:
            raise UserError(
                f"{self.checkpoint.path} has no vessel segmenter; use a model of pairs, such as "
                "the starter."
            )
        return MaskPredictor(load_segmenter(self.checkpoint), self.checkpoint.device_context)

    def plan_severities(self, grade: Grade | Sequence[Grade] | None, count: int) -> np.ndarray:
        """Return each image's severity, for a call's `grade` and its `num_images` as `count`.

        Raises:
            UserError: If `count` is out of range, or the model cannot generate a `grade`.
        """
        recipe = self.checkpoint.recipe
        planning.validate_image_count(count, "num_images")
        if grade is None:
            return planning.plan_balanced_severities(count, recipe)
        grades = [grade] if isinstance(grade, str | int | float) else grade
        if not grades:
            raise UserError("grade must hold at least one grade, got an empty list.")
        severities = [recipe.classes.parse_stage(entry, "grade") for entry in grades]
        recipe.check_severities(severities)
        return np.repeat(severities, count)

    def get_label(self, severity: float) -> int:
        """Return the label of an image that was generated at `severity`."""
        return round_to_grade(severity) if self.checkpoint.recipe.is_graded else UNGRADED

    def build_sampler(
        self,
        options: SamplerOptions,
        seed: int,
        eye: Eye | None = None,
        batch_size: int | None = None,
    ) -> RejectionSampler:
        """Return the sampler of `generate`. Networks stay loaded until `options` change.

        Raises:
            UserError: If `options`, `eye` or `batch_size` is invalid for the model.
        """
        if batch_size is not None and batch_size < 1:
            raise UserError(f"batch_size must be at least 1, got {batch_size}.")
        planning.validate_eye(self.checkpoint.recipe, eye)
        if options not in self._samplers:
            self._samplers.clear()  # First, so that two sets of networks are never in memory.
            self._samplers[options] = RejectionSampler.load(
                self.resolve_checkpoint(options),
                self.manifest,
                seed=seed,
                pairs=options.pairs,
                filtered=not options.no_filter,
                resolution=planning.resolve_output_resolution(self.checkpoint.recipe, options.size),
                lesions=options.lesions,
            )
        sampler = self._samplers[options]
        batch_size = batch_size or sampler.batch_size
        return replace(sampler, seed=seed, eye=eye, batch_size=batch_size)

    def build_renderer(
        self,
        masks: PathLike | Sequence[MaskInput],
        options: SamplerOptions,
        seed: int,
        batch_size: int | None,
    ) -> MaskRenderer:
        """Return the sampler of `generate --from-masks`.

        Raises:
            UserError: If an argument is invalid, or the model cannot render `masks`.
        """
        recipe, kind = self.checkpoint.recipe, select_mask_kind(options.pairs, options.lesions)
        options = options._replace(pairs=kind == "vessels", slow=True)
        sampler = self.build_sampler(options, seed, batch_size=batch_size)
        resolution = planning.resolve_output_resolution(recipe, options.size)
        return MaskRenderer.from_sampler(sampler, open_given_masks(masks, kind, recipe), resolution)

    def resolve_checkpoint(self, options: SamplerOptions) -> Checkpoint:
        """Validate `options`, and return the checkpoint with their sampling settings.

        Raises:
            UserError: If an option is out of range, or requests masks that the model lacks.
        """
        recipe = self.checkpoint.recipe
        planning.validate_pair_support(recipe, self.checkpoint.path, options.pairs)
        planning.validate_lesion_support(recipe, self.checkpoint.path, options.lesions)
        planning.validate_resolution(options.size, "size")
        steps, guidance = options.num_inference_steps, options.guidance_scale
        try:
            return replace(
                self.checkpoint, recipe=recipe.with_sampling(options.slow, steps, guidance)
            )
        except UserError as error:
            message = str(error).replace("--steps", "num_inference_steps")
            raise UserError(message.replace("--guidance", "guidance_scale")) from None
