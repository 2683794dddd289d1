"""The `export` command."""

from typing import TypedDict

from ..publishing.local_export import EXPORT_WRITERS, ExportSource, write_export
from ..runtime.errors import UserError
from ..runtime.logging import log_info
from ..runtime.paths import PathLike
from ..storage.checksums import compute_fingerprint
from ..storage.manifests import DataManifest, ExportManifest
from ..storage.outputs import (
    finalize_output,
    get_output_kind,
    lock_output_directory,
    verify_files,
)
from ..storage.workspace import Workspace


class ExportResult(TypedDict):
    """The output `path`, the image count in total and per grade, and whether they are `real`."""

    path: str
    count: int
    counts: list[int]
    real: bool


def export(
    source: PathLike | None = None,
    *,
    format: str = "imagefolder",
    out: PathLike | None = None,
    workspace: PathLike | None = None,
) -> ExportResult:
    """Write a set, or prepared data, as PNG files or as WebDataset shards.

    A complete export is never modified, so that edits to it survive another run.

    Args:
        source: A set or prepared data, by directory or name. Default: the latest set.
        format: `imagefolder` for a directory per grade with labels.csv, or `webdataset`.
        out: The output directory. Default: one in the workspace.
        workspace: The workspace directory.

    Returns:
        The output `path`, and the image `counts` per grade.

    Raises:
        UserError: The source is missing or corrupt, or `out` holds other files.
    """
    if format not in EXPORT_WRITERS:
        raise UserError(f"--format must be {' or '.join(EXPORT_WRITERS)}, got {format!r}.")
    store = Workspace(workspace)
    real = source is not None and get_output_kind(store.resolve_path("data", source)) == "data"
    opened = ExportSource.open(store.find_output("data" if real else "set", source))
    fingerprint = compute_fingerprint([format, opened.manifest.files])
    name = f"{opened.directory.name[:100]}-{format}-{fingerprint[:8]}"
    directory = store.get_output_directory("export", name, out)
    with lock_output_directory(directory, "export", fingerprint) as header:
        if header.complete:
            log_info(
                f"{directory} is already exported, and was left unchanged. For a fresh copy, pass "
                "another --out."
            )
        else:
            verify_files(opened.directory, opened.manifest)
            write_export(opened, directory, format)
            # No checksums, because the files are the user's to edit.
            finalize_output(directory, header, [], ExportManifest(real=real))
    count = sum(opened.counts)
    if isinstance(opened.manifest, DataManifest) and count < opened.manifest.kept:
        log_info(f"Skipped {opened.manifest.kept - count:,} photographs that have no grade.")
    if format == "imagefolder" and not all(opened.counts):
        log_info("Some grades have no image; load with ImageFolder(..., allow_empty=True).")
    return {"path": str(directory), "count": count, "counts": opened.counts, "real": real}
