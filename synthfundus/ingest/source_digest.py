"""A digest by which a collection of raw photographs is recognized again."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from ..runtime.threads import map_in_threads
from .file_listing import list_files

_SAMPLED_BYTES = 1 << 16


def compute_source_digest(directories: Iterable[Path]) -> str:
    """Return one SHA-256 of the image files below `directories`, whatever their names and labels.

    Lineage publishes it. A digest for each file would let anyone who has a photograph confirm
    that it was trained on; this one can be tested only by someone who has all of them.
    """
    paths = [path for directory in directories for path in list_files(directory).images]
    return hashlib.sha256(b"".join(sorted({*map_in_threads(_hash_file, paths)}))).hexdigest()


def _hash_file(path: Path) -> bytes:
    """Hash the length and the middle of a file, which avoids reading a large source twice."""
    try:
        with path.open("rb") as file:
            length = path.stat().st_size
            file.seek(max(length - _SAMPLED_BYTES, 0) // 2)
            return hashlib.sha256(length.to_bytes(8) + file.read(_SAMPLED_BYTES)).digest()
    except OSError:  # `prepare` rejects such a file, so no model is trained on it.
        return b""
