"""Recording the results of `evaluate` and `benchmark grading` in a set and its card."""

from collections.abc import Callable
from pathlib import Path

from ..runtime.errors import UserError
from ..runtime.logging import log_info
from ..storage.atomic_io import write_json
from ..storage.manifests import CopyFinding, FailedEvaluation, SetManifest
from ..storage.outputs import get_output_kind, lock_output_directory, read_manifest, write_manifest
from ..storage.shards import get_shard_paths, read_features
from .card import write_card
from .results_file import (
    FAULT_VERDICT,
    RESULTS_FILENAME,
    EvaluationSummary,
    GradingSummary,
    SetResults,
    read_results,
)


def record_copy_finding(directory: Path, real_count: int, rows: list[int]) -> None:
    """Record in a set's manifest that its `rows`, if any, copy one of `real_count` real images.

    Raises:
        UserError: If the manifest cannot be written, since the set would then seem publishable.
    """
    if not rows or get_output_kind(directory) != "set":
        return
    finding = CopyFinding(real_count=real_count, rows=rows)
    # The same search reproduces, and so locates, a finding whose rows were not recorded.
    superseded = finding, CopyFinding(real_count=real_count, rows=None)
    try:
        fingerprint = read_manifest(directory, SetManifest).fingerprint
        with lock_output_directory(directory, "set", fingerprint):
            manifest = read_manifest(directory, SetManifest)
            findings = [*(f for f in manifest.copy_findings if f not in superseded), finding]
            write_manifest(directory, manifest.model_copy(update={"copy_findings": findings}))
    except OSError as error:
        raise UserError(
            f"{len(rows):,} images of {directory} are copies of real eyes, but its manifest "
            f"could not record that ({error.strerror}); make it writable and evaluate it again."
        ) from error


def record_evaluation(directory: Path, fingerprint: str, summary: EvaluationSummary) -> None:
    """Add the `evaluate` run with `fingerprint`, if `directory` is a set and not an export.

    Raises:
        OSError: If the manifest cannot record a failed evaluation.
    """
    if get_output_kind(directory) == "set":
        _record_verdict(directory, summary)
    _update_results(directory, lambda results: results.evaluate.update({fingerprint[:16]: summary}))


def record_grading(directory: Path, fingerprint: str, summary: GradingSummary) -> None:
    """Like `record_evaluation`, for a run of `benchmark grading`."""
    _update_results(directory, lambda results: results.grading.update({fingerprint[:16]: summary}))


def _record_verdict(directory: Path, summary: EvaluationSummary) -> None:
    """Keep a failure in the manifest, where deleting results.json does not clear it."""
    manifest = read_manifest(directory, SetManifest)
    failure = manifest.failed_evaluation
    if summary["verdict"] == FAULT_VERDICT:
        failure = FailedEvaluation(warnings=summary["warnings"])
    elif failure and failure.inherited:
        failure = None
    if failure != manifest.failed_evaluation and not manifest.exported:
        with lock_output_directory(directory, "set", manifest.fingerprint):
            manifest = read_manifest(directory, SetManifest)
            write_manifest(directory, manifest.model_copy(update={"failed_evaluation": failure}))


def _update_results(directory: Path, update: Callable[[SetResults], None]) -> None:
    if get_output_kind(directory) != "set":
        return
    manifest = read_manifest(directory, SetManifest)
    if manifest.exported:
        return
    try:
        with lock_output_directory(directory, "set", manifest.fingerprint):
            results = read_results(directory)
            update(results)
            write_json(directory / RESULTS_FILENAME, results)
            shards = get_shard_paths(directory, manifest)
            write_card(directory, manifest, shards, read_features(shards[0]))
    except (OSError, UserError) as error:  # The report is valid even if the set is read-only.
        log_info(f"Could not add this result to the card of {directory}: {error}")
