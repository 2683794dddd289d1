"""The last steps of `generate` and `filter`: the FID gate, preview, card and manifest."""

from pathlib import Path
from typing import TypedDict, cast

from ..filters.fid_gate import FidGate
from ..model.lineage import is_checked_for_copies
from ..runtime.logging import log_info
from ..storage.contact_sheets import group_samples_by_grade, write_contact_sheet
from ..storage.manifests import ManifestHeader, SetManifest
from ..storage.outputs import finalize_output, read_manifest, verify_files
from ..storage.shards import get_shard_paths, read_features, read_samples
from .card import PREVIEW_FILENAME, write_card


class FidGateSummary(TypedDict):
    """A `FidGateResult` as a dictionary."""

    passed: bool
    max_fid: float
    fid: float | None
    floor: float | None
    reason: str | None
    sample_size: int
    extractor: str
    real: str
    inherited: bool


class SetSummary(TypedDict):
    """What `generate` and `filter` return of a set. Lists have one entry for each grade."""

    path: str
    count: int
    counts: list[int]
    candidates: list[int]
    rejections: dict[str, list[int]]
    size: int
    splits: dict[str, int]
    fid_gate: FidGateSummary | None
    checked_for_copies: bool


def finalize_set(
    directory: Path,
    header: ManifestHeader,
    manifest: SetManifest,
    shards: list[Path],
    fid_gate: FidGate | None,
) -> SetManifest:
    """Run any `fid_gate` on the `shards`, write the preview and card, and mark the set complete.

    Returns:
        The manifest as written.
    """
    gate_result = manifest.fid_gate if fid_gate is None else fid_gate(shards)
    manifest = manifest.model_copy(update={**dict(header), "fid_gate": gate_result})
    preview_path = directory / PREVIEW_FILENAME
    write_contact_sheet(
        preview_path, group_samples_by_grade(read_samples(shards[:1]), manifest.classes)
    )
    write_card(directory, manifest, shards, read_features(shards[0]))
    return finalize_output(directory, header, [*shards, preview_path], manifest)


def recheck_set(
    directory: Path, header: ManifestHeader, fid_gate: FidGate | None, status: str
) -> SetManifest:
    """Verify a complete set, log that it already has `status`, and rerun any `fid_gate`."""
    manifest = read_manifest(directory, SetManifest)
    verify_files(directory, manifest)
    log_info(f"{directory} is already {status}")
    if fid_gate is None:
        return manifest
    return finalize_set(directory, header, manifest, get_shard_paths(directory, manifest), fid_gate)


def summarize_set(directory: Path, manifest: SetManifest) -> SetSummary:
    """Return the result keys that `generate` and `filter` share."""
    gate = manifest.fid_gate
    return {
        "path": str(directory),
        "count": manifest.count,
        "counts": manifest.counts,
        "candidates": manifest.candidates,
        "rejections": manifest.rejections,
        "size": manifest.size,
        "splits": manifest.splits,
        "fid_gate": cast(FidGateSummary, gate.model_dump()) if gate else None,
        "checked_for_copies": is_checked_for_copies(manifest),
    }
