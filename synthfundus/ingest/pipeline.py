"""The stages of `prepare`: plan from file names and tables, then decode, select and write."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..datasets.prepared import PreparedDataset
from ..runtime.errors import UserError
from ..runtime.grades import LabelScale
from ..runtime.logging import log_info, track_progress
from ..runtime.paths import PathLike
from ..runtime.threads import map_in_threads
from ..storage.checksums import compute_fingerprint
from ..storage.manifests import DataManifest
from ..storage.outputs import finalize_output, lock_output_directory, read_manifest, verify_files
from ..storage.workspace import Workspace
from .attribution import describe_sources
from .deduplication import find_matches
from .discovery import Discovery, discover_sources
from .eyeq import apply_eyeq_ratings
from .image_store import STORE_FILENAME, ImageStore
from .preprocessing import preprocess_record
from .quality import DEFAULT_MIN_QUALITY
from .records import Rejection, SourceRecord
from .resolution import LabelOptions
from .selection import Assignment, select_records
from .source_digest import compute_source_digest
from .writer import REJECTION_LOG_FILENAME, DatasetWriter, write_rejection_log


class Resolutions(NamedTuple):
    """The resolution to prepare at, for data without masks and with vessel or lesion masks."""

    without_masks: int = 256
    with_masks: int = 512


@dataclass(frozen=True)
class PreparationPlan:
    """Everything that determines the prepared data.

    Attributes:
        name: The first source's name, which starts the default output directory's.
        sources: The source directories.
        discovery: The photographs and their metadata.
        resolution: The width and height of the crops.
        min_quality: The lowest quality score that is kept.
        terms: The user's terms for the photographs below each source directory.
        classes: The label scale.
    """

    name: str
    sources: Sequence[Path]
    discovery: Discovery
    resolution: int
    min_quality: float
    terms: Mapping[Path, str]
    classes: LabelScale

    def compute_fingerprint(self) -> str:
        """Return a digest of the settings, the metadata and the state of the source files."""
        inputs = hashlib.sha256()
        for record in self.discovery.records:
            inputs.update(record.describe_inputs().encode())
        for path in sorted(self.discovery.skipped):
            inputs.update(ascii(path).encode())
        terms = {str(directory): text for directory, text in self.terms.items()}
        return compute_fingerprint(
            [self.resolution, self.min_quality, terms, self.classes, inputs.hexdigest()]
        )


def plan_preparation(
    sources: Sequence[Path],
    options: LabelOptions,
    resolution: int | Resolutions,
    terms: Mapping[Path, str],
    min_quality: float = DEFAULT_MIN_QUALITY,
    eyeq_tables: Sequence[Path] = (),
) -> PreparationPlan:
    """Resolve the metadata of the photographs below `sources`, which are absolute directories.

    Raises:
        UserError: A source has no labelled photograph, or its labels are invalid or ambiguous.
    """
    discovery = discover_sources(sources, options)
    records = apply_eyeq_ratings(discovery.records, eyeq_tables, sources, options.table.scale)
    if conflicts := [r.path for r in records if r.rejection_reason == "conflicting_labels"]:
        log_info(
            f"Rejecting {len(conflicts):,} images whose rows conflict, such as {conflicts[0]}; "
            "pass a table with one row for each image as `prepare --labels`."
        )
    if isinstance(resolution, Resolutions):
        has_masks = any(record.mask_paths for record in records)
        resolution = resolution.with_masks if has_masks else resolution.without_masks
    discovery = replace(discovery, records=records)
    return PreparationPlan(
        sources[0].name,
        sources,
        discovery,
        resolution,
        min_quality,
        terms,
        options.table.scale.classes,
    )


def run_preparation(
    plan: PreparationPlan, workspace: Workspace, output_directory: PathLike | None = None
) -> PreparedDataset:
    """Write the prepared data, resume an interrupted run, or reuse a finished one.

    Raises:
        UserError: Every image is rejected, or the output directory holds something else.
    """
    fingerprint = plan.compute_fingerprint()
    name = f"{plan.name}-{fingerprint[:8]}"
    directory = workspace.get_output_directory("data", name, output_directory)
    with lock_output_directory(directory, "data", fingerprint) as header:
        if header.complete:
            verify_files(directory, manifest := read_manifest(directory, DataManifest))
        else:
            with closing(ImageStore(directory)) as store:
                shard_paths, content = _build_dataset(plan, directory, store)
            digest = compute_source_digest(plan.sources)
            content = content.model_copy(update={"source_digest": digest})
            manifest = finalize_output(directory, header, shard_paths, content)
        (directory / STORE_FILENAME).unlink(missing_ok=True)
    if manifest.rejected:
        log_path = directory / REJECTION_LOG_FILENAME
        log_info(f"Rejected {manifest.rejected:,} files; the reasons are in {log_path}")
    missing_grades = [
        str(grade) for grade in plan.classes.grades if not manifest.counts["train"][grade]
    ]
    if missing_grades and (len(missing_grades) < len(plan.classes) or manifest.ungraded is None):
        log_info(
            f"No training image has grade {' or '.join(missing_grades)}; "
            "add some, or fine-tune with `train --from`."
        )
    return PreparedDataset(directory, manifest)


def _build_dataset(
    plan: PreparationPlan, directory: Path, store: ImageStore
) -> tuple[list[Path], DataManifest]:
    _preprocess_records(plan, store)
    records, rejections = list(plan.discovery.records), dict(plan.discovery.skipped)
    accepted = []
    for index, record in enumerate(records):
        if rejection := store.get_rejection(index):
            rejections[record.path] = rejection
            continue
        accepted.append(index)
        if invalid_masks := store.get_invalid_masks(index):
            rejections |= invalid_masks
            records[index] = _remove_masks(record, invalid_masks)

    matches = find_matches(len(accepted), lambda position: store.get_descriptor(accepted[position]))
    results = select_records([records[index] for index in accepted], matches)
    assignments: dict[int, Assignment] = {}
    for index, result in zip(accepted, results, strict=True):
        if isinstance(result, Rejection):
            rejections[records[index].path] = result
        elif result.lesion_index is None:
            assignments[index] = result
        else:
            assignments[index] = result._replace(lesion_index=accepted[result.lesion_index])
    write_rejection_log(directory, rejections)
    _log_first_errors(rejections)
    if not assignments:
        raise UserError(f"Every image was rejected; see {directory / REJECTION_LOG_FILENAME}.")

    kept = [records[index] for index in assignments]
    if count := sum(record.patient is None and record.split is None for record in kept):
        log_info(
            f"{count:,} photographs have no patient id, so each was split by itself; if names or a "
            "table give one, pass `prepare --patient-pattern` or `--patient-column`."
        )
    has_vessel_masks = any(record.vessel_annotation for record in plan.discovery.records)
    credits = describe_sources(kept, plan.terms)
    writer = DatasetWriter(
        directory, store, records, assignments, credits, has_vessel_masks, plan.classes
    )
    shard_paths = writer.write_shards()
    writer.write_contact_sheet()
    return shard_paths, writer.build_manifest(plan.resolution, rejections)


def _preprocess_records(plan: PreparationPlan, store: ImageStore) -> None:
    """Add the records that `store` lacks."""
    records, start = plan.discovery.records, len(store)
    if start:
        log_info(f"Resuming after {start:,} of {len(records):,} photographs")
    preprocess = partial(
        preprocess_record, resolution=plan.resolution, min_quality=plan.min_quality
    )
    with track_progress("Reading photographs") as update_progress:
        for index, result in enumerate(map_in_threads(preprocess, records[start:]), start):
            store.add(index, result)
            update_progress(index + 1, len(records))


def _remove_masks(record: SourceRecord, invalid_masks: Mapping[Path, Rejection]) -> SourceRecord:
    if any(path in invalid_masks for path in record.vessel_annotation or ()):
        record = replace(record, vessel_annotation=None)
    if any(path in invalid_masks for _, path in record.lesion_annotation):
        record = replace(record, lesion_annotation=())
    return record


def _log_first_errors(rejections: dict[Path, Rejection]) -> None:
    """Log one example of each reason that the user can probably correct."""
    examples = {why.reason: (path, why.detail) for path, why in reversed(rejections.items())}
    for reason, (path, detail) in examples.items():
        if reason in ("filtered", "unreadable"):
            log_info(f"{reason.capitalize()}: {path}: {detail}")
        elif reason != "unused_mask" and (reason.endswith("mask") or reason == "not_vessels"):
            log_info(f"{reason.replace('_', ' ').capitalize()}: {detail or path}")
