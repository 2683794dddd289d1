"""The life cycle of an output directory: locking, finalizing, reading and verifying it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import ValidationError

from ..runtime.errors import UserError
from .atomic_io import JsonObject, get_temporary_path, read_json, write_json
from .checksums import compute_checksum, compute_checksums
from .manifests import (
    CARD_FILENAME,
    KIND_COMMANDS,
    KIND_DESCRIPTIONS,
    MANIFEST_FILENAME,
    Manifest,
    ManifestHeader,
    OutputKind,
)
from .migrations import FORMAT_VERSION, migrate_evaluation_findings, migrate_manifest

_LOCK_FILENAME = ".lock"


def get_output_kind(directory: Path) -> OutputKind | None:
    """Return the kind of output in `directory`, or None if synthfundus did not write it."""
    if not (directory / MANIFEST_FILENAME).is_file():
        return None
    try:
        return get_manifest_kind(read_json(directory / MANIFEST_FILENAME))
    except UserError:
        return None


def get_manifest_kind(content: JsonObject) -> OutputKind | None:
    """Return the kind of an unparsed manifest, or None if another program wrote it."""
    return content.get("kind") if "synthfundus_version" in content else None


def read_manifest[Schema: Manifest](directory: Path, schema: type[Schema]) -> Schema:
    """Read the manifest of a complete output, migrated to the current format.

    Raises:
        UserError: `directory` holds no complete, valid output of the kind that `schema` describes.
    """
    kind = schema.get_kind()
    if get_output_kind(directory) != kind:
        raise UserError(
            f"{directory} is not a {KIND_DESCRIPTIONS[kind]}; give a directory that "
            f"`{KIND_COMMANDS[kind]}` wrote."
        )
    return parse_manifest(read_json(directory / MANIFEST_FILENAME), schema, directory)


def parse_manifest[Schema: Manifest](
    content: JsonObject, schema: type[Schema], location: Path | str = "The repository"
) -> Schema:
    """Migrate and validate a manifest. Error messages name `location`.

    Raises:
        UserError: The manifest is incomplete, invalid, or of a newer format.
    """
    try:
        if content["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{location} has format version {content['format_version']}, but this release "
                f"reads up to {FORMAT_VERSION}; upgrade synthfundus."
            )
        if not content["complete"]:
            command = KIND_COMMANDS[schema.get_kind()]
            raise UserError(
                f"{location} is unfinished; rerun its `{command}` command to resume it."
            )
        if isinstance(location, Path):
            content = migrate_evaluation_findings(content, location)
        manifest = schema.model_validate(migrate_manifest(content))
    except (ValidationError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{location} has an invalid manifest; get an unaltered copy.") from error
    if any(path.anchor or ".." in path.parts for path in map(Path, manifest.files)):
        raise UserError(f"The manifest of {location} points outside it; get an unaltered copy.")
    return manifest


def write_manifest(directory: Path, manifest: ManifestHeader) -> None:
    """Write `manifest` to `directory` atomically."""
    write_json(directory / MANIFEST_FILENAME, manifest)


def verify_files(directory: Path, manifest: Manifest) -> None:
    """Raise `UserError` unless every file that `manifest` lists matches its checksum."""
    for name, expected_checksum in manifest.files.items():
        path = directory / name
        if not path.is_file() or compute_checksum(path) != expected_checksum:
            raise UserError(f"{path} is missing or corrupt; restore it, or recreate {directory}.")


@contextmanager
def lock_output_directory(
    directory: Path, kind: OutputKind, fingerprint: str
) -> Iterator[ManifestHeader]:
    """Lock `directory` for the run with `fingerprint`, creating it if necessary.

    Yields:
        The manifest header, which is `complete` if an earlier run finished the output.

    Raises:
        UserError: The directory is locked, or holds the user's files or another run's output.
    """
    manifest_path = directory / MANIFEST_FILENAME
    transient_paths = {directory / _LOCK_FILENAME, get_temporary_path(manifest_path)}
    if (
        directory.exists()
        and not get_output_kind(directory)
        and (directory.is_file() or {*directory.iterdir()} - transient_paths)
    ):
        raise UserError(
            f"{directory} holds files that synthfundus did not create; choose another --out."
        )
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / _LOCK_FILENAME).acquire(blocking=False)
    except Timeout:
        raise UserError(
            f"Another command is writing to {directory}; wait for it to finish."
        ) from None
    with lock:
        # A run that failed before it stored any result does not reserve the directory.
        if {*directory.iterdir()} <= {*transient_paths, manifest_path, directory / CARD_FILENAME}:
            write_manifest(directory, _create_header(kind, fingerprint, complete=False))
        content = read_json(manifest_path)
        if (content["kind"], content["fingerprint"]) != (kind, fingerprint):
            raise UserError(
                f"{directory} was created with other settings or inputs; repeat those to resume "
                "it, or choose another --out."
            )
        yield _create_header(kind, fingerprint, content["complete"])


def finalize_output[Schema: Manifest](
    directory: Path, header: ManifestHeader, files: Iterable[Path], manifest: Schema
) -> Schema:
    """Mark a locked directory as complete. This is the last write of every run.

    Args:
        directory: The output directory.
        header: The value that `lock_output_directory` yielded.
        files: The files to record checksums of.
        manifest: The content. Its header fields and `files` are replaced.

    Returns:
        The manifest as written.
    """
    header = _create_header(header.kind, header.fingerprint, complete=True)
    checksums = compute_checksums(directory, files)
    write_manifest(directory, manifest.model_copy(update={**dict(header), "files": checksums}))
    return read_manifest(directory, type(manifest))


def _create_header(kind: OutputKind, fingerprint: str, complete: bool) -> ManifestHeader:
    return ManifestHeader(
        kind=kind,
        synthfundus_version=version("synthfundus"),
        fingerprint=fingerprint,
        complete=complete,
    )
