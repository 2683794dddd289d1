"""Listing of a source directory's files by type."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..runtime.errors import UserError
from ..runtime.logging import track_progress
from ..storage.outputs import get_output_kind
from .image_io import is_image
from .table_io import TABLE_SUFFIXES

_SYSTEM_PREFIXES = (".", "__MACOSX", "~$", "$RECYCLE", "@eaDir")
_ARCHIVE = re.compile(r"(?i).*\.(zip|7z|rar|tar|tgz|tar\.\w+)(\.\d+)?")
# Competitions ship templates that look like label tables but give every test image grade 0.
_SUBMISSION_TEMPLATE = re.compile(r"(?i)submission|challenge\d_upload")


@dataclass
class FileListing:
    """The files below one directory, each list in sorted order."""

    images: list[Path] = field(default_factory=list)
    tables: list[Path] = field(default_factory=list)
    archives: list[Path] = field(default_factory=list)
    other_files: list[Path] = field(default_factory=list)


def list_files(source: Path) -> FileListing:
    """List the files below `source`, except system files and this program's outputs.

    Raises:
        UserError: `source` is not a directory or contains no image.
    """
    if source.is_file() and _ARCHIVE.fullmatch(source.name):
        raise UserError(f"{source} is an archive; unpack it and pass the resulting directory.")
    if not source.is_dir():
        raise UserError(f"There is no directory at {source}; check the path.")
    listing, paths = FileListing(), list(walk_directory(source))
    with track_progress("Listing files") as update_progress:
        for count, path in enumerate(paths, 1):
            if path.suffix.lower() in TABLE_SUFFIXES and not _SUBMISSION_TEMPLATE.search(path.name):
                listing.tables.append(path)
            elif _ARCHIVE.fullmatch(path.name):
                listing.archives.append(path)
            else:
                (listing.images if is_image(path) else listing.other_files).append(path)
            update_progress(count, len(paths))
    if not listing.images:
        remedy = "pass a directory of JPEG, PNG, TIFF or DICOM files"
        if listing.archives:
            remedy = f"unpack its archives, such as {listing.archives[0].name}"
        raise UserError(f"{source} contains no images; {remedy}.")
    return listing


def walk_directory(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield files in sorted order, following symbolic links except to `ancestors`."""
    resolved = directory.resolve()
    if resolved in ancestors or get_output_kind(directory):
        return
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if entry.name.startswith(_SYSTEM_PREFIXES):
            continue
        if entry.is_dir():
            yield from walk_directory(directory / entry.name, ancestors | {resolved})
        else:
            yield directory / entry.name
