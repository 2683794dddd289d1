"""One run of `generate`: its options, and the plan that they resolve to."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from ..config.recipe import Recipe
from ..filters.fid_gate import FidGate, FidGateOptions
from ..ingest.dataset_import import DataSource
from ..ingest.given_masks import GivenMasks
from ..ingest.lookup import resolve_dataset
from ..model.checkpoint import Checkpoint, read_model
from ..model.generator import Eye
from ..model.lineage import extract_lineage, get_grader_checksums
from ..model.lookup import resolve_model
from ..runtime import distributed
from ..runtime.device import select_device
from ..runtime.distributed import run_on_main_process
from ..runtime.errors import UserError
from ..runtime.extractor_names import INCEPTION
from ..runtime.grades import round_to_grade
from ..runtime.paths import PathLike
from ..storage.checksums import compute_fingerprint
from ..storage.manifests import ManifestHeader, ModelManifest, SetManifest, SetSettings
from ..storage.outputs import lock_output_directory
from ..storage.workspace import Workspace
from . import planning
from .card import write_incomplete_card
from .dry_run import DryRunEstimate, estimate_cost
from .finalization import finalize_set, recheck_set
from .layout import SetLayout
from .mask_rendering import MaskRenderer, open_given_masks, plan_mask_severities, select_mask_kind
from .rejection_sampling import RejectionSampler
from .writer import delete_shard_records, write_shards


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    """The arguments of `synthfundus.generate`, which documents them."""

    stage: str | float | None = None
    n: int | None = None
    top_up: DataSource | None = None
    counts: str | Mapping[Any, int] | None = None
    eye: Eye | None = None
    pairs: bool = False
    masks: str | Sequence[str] | None = None
    from_masks: PathLike | None = None
    size: int | None = None
    model: PathLike | None = None
    seed: int = 0
    no_filter: bool = False
    slow: bool = False
    steps: int | None = None
    guidance: float | None = None
    batch_size: int | None = None
    max_fid: float | None = None
    real: DataSource | None = None
    extractor: str = INCEPTION
    out: PathLike | None = None

    @property
    def has_vessel_masks(self) -> bool:
        is_implied = self.from_masks is not None and not self.has_lesion_masks
        return self.pairs or is_implied or "vessels" in planning.parse_masks(self.masks)

    @property
    def has_lesion_masks(self) -> bool:
        return "lesions" in planning.parse_masks(self.masks)

    def __post_init__(self) -> None:
        if self.top_up is not None and (self.stage is not None or self.n is not None):
            raise UserError("--top-up determines the grades and the count; drop --stage and --n.")
        if self.counts is not None and any(
            option is not None for option in (self.stage, self.n, self.top_up)
        ):
            raise UserError(
                "--counts sets the grades and the count; drop --stage, --n and --top-up."
            )
        if self.from_masks is not None and (self.top_up or self.counts or self.eye):
            raise UserError("--from-masks cannot be combined with --top-up, --counts or --eye.")
        if self.n is not None:
            planning.validate_image_count(self.n)


class GeneratedSet(NamedTuple):
    """A complete set. `images_per_second` is None if an earlier run had completed it."""

    directory: Path
    manifest: SetManifest
    images_per_second: float | None


@dataclass(frozen=True)
class GenerationJob:
    """A validated plan for one set. `fid_gate` exists only on the main process."""

    options: GenerationOptions
    workspace: Workspace
    checkpoint: Checkpoint
    model: ModelManifest
    quotas: planning.Quotas
    severities: np.ndarray
    layout: SetLayout
    resolution: int
    fid_gate: FidGate | None
    given_masks: GivenMasks | None

    @classmethod
    def resolve(cls, options: GenerationOptions, workspace: Workspace) -> Self:
        """Find the model and plan the set, without loading a network or creating the output.

        Raises:
            UserError: If an option is invalid, or requests what the model cannot generate.
        """
        gate_options = FidGateOptions(options.max_fid, options.real, options.extractor)
        model_directory = run_on_main_process(partial(resolve_model, workspace, options.model))
        recipe, model = read_model(model_directory)
        severity = None if options.stage is None else recipe.classes.parse_stage(options.stage)
        use_teacher = options.slow or options.from_masks is not None
        recipe = recipe.with_sampling(use_teacher, options.steps, options.guidance)
        recipe = recipe.with_options({"batch_size": options.batch_size})
        planning.validate_pair_support(recipe, model_directory, options.has_vessel_masks)
        planning.validate_lesion_support(recipe, model_directory, options.has_lesion_masks)
        planning.validate_eye(recipe, options.eye)
        resolution = planning.resolve_output_resolution(recipe, options.size)
        device_context, gate, given = select_device(recipe.precision), None, None
        checkpoint = Checkpoint(model_directory, recipe, device_context)
        if options.from_masks is None:
            quotas, splits = _plan_rows(options, severity, recipe, workspace)
            severities = planning.plan_severities(quotas)
        else:
            kind = select_mask_kind(options.has_vessel_masks, options.has_lesion_masks)
            given = open_given_masks(options.from_masks, kind, recipe)
            splits = {"train": options.n or len(given)}
            severities = plan_mask_severities(given, splits["train"], severity, checkpoint)
            quotas = dict(sorted(Counter(severities.tolist()).items()))

        def build_gate() -> None:
            nonlocal gate  # It holds a network, so it is not sent to the other ranks.
            counts = [
                sum(n for s, n in quotas.items() if round_to_grade(s) == g)
                for g in recipe.classes.grades
            ]
            gate = gate_options.build_gate(
                workspace, model, resolution, counts, device_context, recipe.is_graded
            )
            if gate is None and options.real is not None:
                raise UserError("--real is used only by the FID gate; add --max-fid, or drop it.")

        run_on_main_process(build_gate)
        layout = SetLayout(
            splits,
            options.has_vessel_masks,
            recipe.is_graded,
            recipe.classes,
            options.has_lesion_masks,
        )
        return cls(
            options,
            workspace,
            checkpoint,
            model,
            quotas,
            severities,
            layout,
            resolution,
            gate,
            given,
        )

    def estimate(self) -> DryRunEstimate:
        """Estimate the cost of `run`, and write nothing."""
        severities, world_size = self.severities, distributed.get_world_size()
        device_context = self.checkpoint.device_context
        return run_on_main_process(
            lambda: estimate_cost(
                self._load_sampler(), severities, self.layout, device_context, world_size
            )
        )

    def run(self) -> GeneratedSet:
        """Generate the set, resume it, or verify it if it is complete. All ranks call this."""
        model = self.model
        fingerprint = compute_fingerprint(
            [
                self._settings,
                self.layout,
                self.resolution,
                model.files,
                model.thresholds,
                model.data,
            ]
        )
        name = f"{self._get_name_prefix()}-{sum(self.quotas.values())}-{fingerprint[:8]}"
        directory = self.workspace.get_output_directory("set", name, self.options.out)
        lock = lock_output_directory(directory, "set", fingerprint)
        with distributed.enter_on_main_process(lock) as header:
            if not header.complete:
                return self._generate(directory, header)
            recheck = partial(recheck_set, directory, header, self.fid_gate, "generated")
            return GeneratedSet(directory, run_on_main_process(recheck), None)

    def _generate(self, directory: Path, header: ManifestHeader) -> GeneratedSet:
        run_on_main_process(partial(write_incomplete_card, directory))
        sampler, severities = self._load_sampler(), self.severities
        start = time.monotonic()
        shards, counts, generated_count = write_shards(
            directory, sampler, severities, self.layout, self.checkpoint.device_context
        )
        images_per_second = round(generated_count / (time.monotonic() - start), 1)
        manifest = SetManifest(
            **self.layout._asdict(),
            size=self.resolution,
            count=len(severities),
            counts=counts.accepted,
            candidates=counts.candidates,
            rejections=counts.rejections,
            first_failure_only=sampler.filter_pipeline.short_circuit,
            thresholds=sampler.filter_pipeline.thresholds,
            settings=self._settings,
            model=extract_lineage(self.model),
            grader_checksums=[] if self.options.no_filter else get_grader_checksums(self.model),
        )
        finalize = partial(finalize_set, directory, header, manifest, shards, self.fid_gate)
        manifest = run_on_main_process(finalize)
        run_on_main_process(partial(delete_shard_records, directory))
        return GeneratedSet(directory, manifest, images_per_second)

    @cached_property
    def _settings(self) -> SetSettings:
        return SetSettings(
            quotas={str(severity): count for severity, count in self.quotas.items() if count},
            seed=self.options.seed,
            sampling=self.checkpoint.recipe.describe_sampler(),
            eye=self.options.eye,
            given_masks=self.given_masks.compute_fingerprint() if self.given_masks else None,
            filtered=not (self.options.no_filter or self.given_masks),
        )

    def _load_sampler(self) -> RejectionSampler:
        options = self.options
        sampler = RejectionSampler.load(
            self.checkpoint,
            self.model,
            seed=options.seed,
            pairs=options.has_vessel_masks,
            filtered=not options.no_filter,
            resolution=self.resolution,
            lesions=self.layout.lesion_masks,
        )
        if self.given_masks:
            return MaskRenderer.from_sampler(sampler, self.given_masks, self.resolution)
        return replace(sampler, eye=options.eye)

    def _get_name_prefix(self) -> str:
        prefix = "fundus-pairs" if self.options.has_vessel_masks else "fundus"
        prefix += "-lesions" * self.layout.lesion_masks
        if self.given_masks:
            return f"{prefix}-from-masks"
        if self.options.top_up is not None:
            return f"{prefix}-topup"
        if self.options.counts is not None:
            return f"{prefix}-counts"
        if self.options.stage is not None:
            return f"{prefix}-stage{next(iter(self.quotas)):g}"
        return f"{prefix}-balanced" if self.layout.graded else prefix


def _plan_rows(
    options: GenerationOptions, severity: float | None, recipe: Recipe, workspace: Workspace
) -> tuple[planning.Quotas, dict[str, int]]:
    """Return the set's row counts by severity and by split."""
    split_weights = recipe.get_pairs().splits if options.has_vessel_masks else {}
    count = options.n or sum(split_weights.values()) or planning.DEFAULT_COUNT
    if options.top_up is not None:
        resolve = partial(
            resolve_dataset, workspace, [options.top_up], recipe.size, classes=recipe.classes
        )
        # Only the training split is topped up: synthetic images must not enter the others.
        dataset = run_on_main_process(resolve)
        recipe.classes.check_matches(dataset.classes, f"--top-up {dataset.path}")
        training_counts = dataset.manifest.counts["train"]
        quotas, split_weights = planning.compute_top_up_quotas(training_counts), {}
    elif options.counts is not None:
        quotas = planning.parse_counts(options.counts, recipe.classes)
    elif severity is None and not recipe.is_graded:
        return {0.0: count}, planning.allocate_splits(count, split_weights)
    else:
        quotas = planning.allocate_quotas(count, severity, recipe.classes)
    recipe.check_severities(quotas)
    return quotas, planning.allocate_splits(sum(quotas.values()), split_weights)
