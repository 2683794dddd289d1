"""One run of `filter`: rescoring an existing set and writing the images that pass as a new one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import FiniteFloat, TypeAdapter, ValidationError

from ..datasets.sources import ImageSource
from ..filters.fid_gate import FidGate, FidGateOptions
from ..filters.pipeline import FilterPipeline
from ..filters.registry import is_copy_check
from ..filters.statistics import GradeCounts
from ..model.checkpoint import Checkpoint, read_model
from ..model.lineage import (
    extract_filter_lineage,
    get_grader_checksums,
    is_published,
    list_ancestry,
)
from ..model.lookup import resolve_model
from ..runtime.device import select_device
from ..runtime.errors import UserError
from ..runtime.paths import PathLike
from ..storage.checksums import compute_fingerprint
from ..storage.manifests import CopyFinding, ModelManifest, ModelReference, SetManifest, SetSettings
from ..storage.outputs import lock_output_directory
from ..storage.shards import write_splits
from ..storage.workspace import Workspace
from .card import write_incomplete_card
from .finalization import finalize_set, recheck_set
from .layout import SetLayout
from .reference_images import ReferenceIndex, load_counterfactual_descriptors, load_reference_index
from .selection import (
    SelectedImage,
    compute_balanced_counts,
    count_grades,
    filter_source,
    rebalance_images,
)


@dataclass(frozen=True)
class FilterJob:
    """A validated plan for filtering `source`.

    Attributes:
        source: A generated set, or a directory of another generator's images.
        checkpoint: The model whose filters apply, and `model` its manifest.
        filter_pipeline: Those filters, with any `--limit` applied.
        calibrated_thresholds: Their thresholds before any `--limit`.
        grade_weights: The proportions of the output's grades, or None to keep all that pass.
        reference: The `--real` photographs that the copy check also searches.
        fid_gate: The gate for the output set.
        fingerprint: The digest of everything that determines the output.
    """

    source: ImageSource
    checkpoint: Checkpoint
    model: ModelManifest
    filter_pipeline: FilterPipeline
    calibrated_thresholds: dict[str, float]
    grade_weights: list[int] | None
    reference: ReferenceIndex | None
    fid_gate: FidGate | None
    fingerprint: str

    @classmethod
    def resolve(
        cls,
        source: ImageSource,
        workspace: Workspace,
        gate_options: FidGateOptions,
        *,
        model: PathLike | None,
        limits: Mapping[str, float],
        balance: bool,
    ) -> Self:
        """Load the filters and any real photographs. `synthfundus.filter` documents the options.

        Raises:
            UserError: If the model cannot filter `source`, or a limit is invalid.
        """
        generator, real = source.manifest.model if source.manifest else None, gate_options.real
        checkpoint, manifest = _open_filter_model(source, workspace, model)
        reference = None if real is None else load_reference_index(workspace, real, source)
        edited = [] if generator else load_counterfactual_descriptors(workspace)
        calibrated = FilterPipeline.load(
            checkpoint,
            manifest,
            pairs=source.has_masks,
            graded=source.has_grades,
            extra_descriptors=edited + ([reference.descriptors] if reference else []),
            extra_mask_descriptors=reference.mask_descriptors if reference else [],
        )
        thresholds = _apply_limits(calibrated.thresholds, limits)
        # A generated set regains its proportions. A directory is balanced.
        counts = source.grade_counts
        weights = counts if source.manifest else [int(count > 0) for count in counts]
        gate = gate_options.build_gate(
            workspace,
            generator or manifest,
            source.resolution,
            compute_balanced_counts(weights, counts) if balance else counts,
            checkpoint.device_context,
            source.has_grades,
        )
        inputs = [source.fingerprint, source.manifest, reference and reference.fingerprint]
        settings = [thresholds, balance, len(edited)]
        return cls(
            source,
            checkpoint,
            manifest,
            replace(calibrated, thresholds=thresholds),
            calibrated.thresholds,
            weights if balance else None,
            reference,
            gate,
            compute_fingerprint([inputs, manifest.files, manifest.data, settings]),
        )

    def run(self, workspace: Workspace, out: PathLike | None) -> tuple[Path, SetManifest]:
        """Write the filtered set, or verify it if it exists. Return its directory and manifest."""
        # The source's name may identify a clinic, and a set's name becomes its repository's.
        name = f"fundus-filtered-{self.fingerprint[:8]}"
        directory = workspace.get_output_directory("set", name, out)
        with lock_output_directory(directory, "set", self.fingerprint) as header:
            if header.complete:
                return directory, recheck_set(directory, header, self.fid_gate, "filtered")
            write_incomplete_card(directory)
            passed, counts = filter_source(self.source, self.filter_pipeline, self.checkpoint)
            _check_passed_counts(counts, self.grade_weights)
            kept = rebalance_images(passed, self.grade_weights) if self.grade_weights else passed
            splits = _count_splits(self.source.manifest, kept)
            layout = SetLayout(
                splits,
                self.source.has_masks,
                self.source.has_grades,
                self.source.classes,
                lesion_masks=bool(self.source.manifest and self.source.manifest.lesion_masks),
            )
            manifest = self._build_manifest(kept, counts, layout)
            samples = (
                replace(sample, columns={**sample.columns, **image.scores})
                for sample, image in zip(
                    self.source.iter_samples([image.row for image in kept]), kept, strict=True
                )
            )
            features = layout.build_features(
                kept[0].scores,
                has_seeds=manifest.model is not None,
                has_laterality=manifest.settings.eye is not None,
            )
            shards = write_splits(directory, splits, samples, features)
            return directory, finalize_set(directory, header, manifest, shards, self.fid_gate)

    def _build_manifest(
        self, kept: list[SelectedImage], counts: GradeCounts, layout: SetLayout
    ) -> SetManifest:
        manifest = SetManifest(
            **layout._asdict(),
            size=self.source.resolution,
            count=len(kept),
            counts=count_grades(kept, len(counts.accepted)),
            passed=counts.accepted,
            candidates=counts.candidates,
            rejections=counts.rejections,
            skipped=dict(self.source.skipped),
            thresholds=self.filter_pipeline.thresholds,
            settings=SetSettings(filtered=True),
            model=None,
            filter_model=extract_filter_lineage(self.model, self.calibrated_thresholds),
            grader_checksums=get_grader_checksums(self.model),
            checked_against=self.reference.record if self.reference else None,
            searched_data=self.reference.verified_data if self.reference else [],
        )
        previous = self.source.manifest
        return _inherit_provenance(manifest, previous) if previous else manifest


def _open_filter_model(
    source: ImageSource, workspace: Workspace, model: PathLike | None
) -> tuple[Checkpoint, ModelManifest]:
    """Open `model`, or by default the one that generated `source`, or else the latest."""
    generator = source.manifest.model if source.manifest else None
    generator_files = generator.files if generator else None
    directory = resolve_model(workspace, model, prefer=lambda m: m.files == generator_files)
    recipe, manifest = read_model(directory)
    if (
        model is None
        and generator
        and is_published(generator)
        and generator_files != manifest.files
    ):
        raise UserError(f"A published model generated {source.path}; name it with --model.")
    if source.has_masks and recipe.pairs is None:
        raise UserError(f"{directory} has no filters for pairs; give a --model of pairs.")
    if source.has_grades and not recipe.is_graded:
        raise UserError(f"{directory} has no filters for grades; give a --model with a grader.")
    if source.has_grades:
        source.classes.check_matches(recipe.classes, f"The model {directory}")
    return Checkpoint(directory, recipe, select_device(recipe.precision)), manifest


def _apply_limits(calibrated: dict[str, float], limits: Mapping[str, float]) -> dict[str, float]:
    thresholds = dict(calibrated)
    for name, limit in limits.items():
        if name not in calibrated:
            raise UserError(f"--limit has no filter {name!r}; choose from {', '.join(calibrated)}.")
        try:
            thresholds[name] = TypeAdapter(FiniteFloat).validate_python(limit)
        except ValidationError:
            raise UserError(f"--limit {name} must be a finite number, got {limit!r}.") from None
        if is_copy_check(name) and thresholds[name] > calibrated[name]:
            raise UserError(
                f"The copy check cannot be loosened: --limit {name} must be at most "
                f"{calibrated[name]:.3f}, got {limit}."
            )
    return thresholds


def _inherit_provenance(manifest: SetManifest, previous: SetManifest) -> SetManifest:
    """Carry over what the `previous` set records about the same images."""
    ancestry = list_ancestry(previous.filter_model) if previous.filter_model else []
    filter_models = [ModelReference(files=model.files, data=model.data) for model in ancestry]
    # Filtering again must not clear a failed gate without measuring FID again.
    failed_gate = previous.fid_gate if previous.fid_gate and not previous.fid_gate.passed else None
    failure = previous.failed_evaluation
    inherited = {
        "failed_evaluation": failure and failure.model_copy(update={"inherited": True}),
        "settings": previous.settings.model_copy(update={"filtered": True}),
        "model": previous.model,
        "earlier_filters": [*previous.earlier_filters, *filter_models],
        "grader_checksums": sorted({*previous.grader_checksums, *manifest.grader_checksums}),
        "checked_against": manifest.checked_against or previous.checked_against,
        "searched_data": sorted({*previous.searched_data, *manifest.searched_data}),
        "copy_findings": [f for f in previous.copy_findings if not _is_resolved(f, manifest)],
        "fid_gate": failed_gate and failed_gate.model_copy(update={"inherited": True}),
    }
    return manifest.model_copy(update=inherited)


def _is_resolved(finding: CopyFinding, manifest: SetManifest) -> bool:
    """Return whether the filtering that `manifest` records removed the copies of `finding`."""
    if finding.rows is not None:
        return True  # `filter_source` rejects those rows.
    # The same photographs would find the copies again, and unrelated ones would not.
    searched, copy_checks = manifest.checked_against, filter(is_copy_check, manifest.thresholds)
    return (
        searched is not None
        and searched.count >= finding.real_count
        and any(any(manifest.rejections[name]) for name in copy_checks)
    )


def _check_passed_counts(counts: GradeCounts, grade_weights: list[int] | None) -> None:
    """Raise a `UserError` if no image passed, or none of a grade that the output must have."""
    rejections = counts.rejections
    if not any(counts.accepted):
        name = max(rejections, key=lambda reason: sum(rejections[reason]))
        raise UserError(
            f"None of the {sum(counts.candidates)} images passed; the `{name}` filter rejected "
            f"{sum(rejections[name])}. Inspect them with `evaluate`, or change a --limit."
        )
    for grade, accepted_count in enumerate(counts.accepted):
        if grade_weights and grade_weights[grade] and not accepted_count:
            name = max(rejections, key=lambda reason: rejections[reason][grade])
            raise UserError(
                f"None of the {counts.candidates[grade]} images of grade {grade} passed; the "
                f"`{name}` filter rejected {rejections[name][grade]}. Pass --no-balance to keep "
                "the other grades."
            )


def _count_splits(previous: SetManifest | None, kept: list[SelectedImage]) -> dict[str, int]:
    """Count the rows that each split keeps. No image moves to another split."""
    if previous is None:
        return {"train": len(kept)}
    boundaries = np.cumsum([0, *previous.splits.values()])
    counts = np.histogram([image.row for image in kept], boundaries)[0].tolist()
    return {split: count for split, count in zip(previous.splits, counts, strict=True) if count}
