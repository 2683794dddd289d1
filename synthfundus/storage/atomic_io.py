"""Atomic file writes, and JSON and array I/O."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_jsonable_python

from ..runtime.errors import UserError

# JSON that has not been validated against a schema.
JsonObject = dict[str, Any]


def get_temporary_path(path: Path) -> Path:
    """Return the file that `write_atomically(path)` writes before it renames it."""
    return path.with_name(f".{path.name}.tmp")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds, and is deleted if not."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = get_temporary_path(path)
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Mapping[str, object] | BaseModel) -> None:
    """Write a JSON object atomically. `content` may contain pydantic models and paths."""
    write_text(path, json.dumps(content, indent=2, default=to_jsonable_python) + "\n")


def read_json(path: Path) -> JsonObject:
    """Read a JSON object, or raise `UserError` if the file holds anything else."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a valid JSON object; restore it or use another directory.")
    return content


def load_or_compute_json[Content](
    path: Path, content_type: type[Content], compute: Callable[[], Content]
) -> Content:
    """Load a JSON cache file as `content_type`, first writing `compute()` to it if it is absent."""
    adapter = TypeAdapter(content_type)
    if not path.exists():
        write_json(path, adapter.dump_python(compute()))
    return adapter.validate_python(read_json(path))


def write_array_rows(
    file: BinaryIO, rows: Iterable[tuple[int, np.ndarray]], offset: int = 0
) -> None:
    """Write (row index, values) pairs into a raw array that starts `offset` bytes into `file`.

    A full disk raises `OSError` here, whereas a write through a memory map would get SIGBUS.
    """
    for row_index, values in rows:
        file.seek(offset + row_index * values.nbytes)
        file.write(values.tobytes())
    file.flush()
