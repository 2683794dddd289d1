"""SHA-256 digests of files and of run settings."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from pydantic_core import to_jsonable_python


def compute_fingerprint(inputs: object) -> str:
    """Hash everything that determines an output. Only a run with the same fingerprint may resume.

    Args:
        inputs: JSON-like data, which may contain pydantic models and paths.
    """
    serialized = json.dumps(inputs, sort_keys=True, default=to_jsonable_python)
    return hashlib.sha256(serialized.encode()).hexdigest()


def compute_checksum(path: Path) -> str:
    """Return the hexadecimal SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_checksums(directory: Path, paths: Iterable[Path]) -> dict[str, str]:
    """Return the checksum of each file, keyed by its POSIX path relative to `directory`."""
    return {
        path.relative_to(directory).as_posix(): compute_checksum(path) for path in sorted(paths)
    }
