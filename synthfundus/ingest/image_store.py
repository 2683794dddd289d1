"""The on-disk store of preprocessed images, which lets an interrupted `prepare` resume."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple
from pathlib import Path

from ..transforms.fov import Aperture, FieldOfView
from .preprocessing import PreprocessedImage
from .records import Rejection

STORE_FILENAME = ".preprocessed.sqlite"
COMMIT_INTERVAL = 64

_PNG_COLUMNS = ("image", "mask", "tracing", "lesion_mask")


@contextmanager
def _translate_write_errors() -> Iterator[None]:
    """SQLite reports a full disk with its own exception type, which commands do not handle."""
    try:
        yield
    except sqlite3.OperationalError as error:
        raise OSError(f"Writing {STORE_FILENAME} failed ({error})") from error


class ImageStore:
    """The result of `preprocess_record` for each record, by the record's index.

    Splits are known only after every image has been seen, so the results wait here.
    """

    @_translate_write_errors()
    def __init__(self, directory: Path) -> None:
        # The output directory is locked already, and network file systems may lack SQLite's locks.
        uri = f"{(directory / STORE_FILENAME).absolute().as_uri()}?nolock=1"
        self._database = sqlite3.connect(uri, uri=True)
        self._database.execute(
            "CREATE TABLE IF NOT EXISTS results (id INTEGER PRIMARY KEY, rejection, quality, "
            f"invalid_masks, fov, descriptor, {', '.join(_PNG_COLUMNS)})"
        )

    def __len__(self) -> int:
        return self._database.execute("SELECT coalesce(max(id) + 1, 0) FROM results").fetchone()[0]

    @_translate_write_errors()
    def close(self) -> None:
        """Commit the pending results and close the file."""
        with closing(self._database):
            self._database.commit()

    @_translate_write_errors()
    def add(self, index: int, result: PreprocessedImage | Rejection) -> None:
        """Store the `result` of the record at `index`, which must equal the store's length."""
        if isinstance(result, Rejection):
            statement = "INSERT INTO results (id, rejection) VALUES (?, ?)"
            self._database.execute(statement, (index, json.dumps(result)))
        else:
            invalid_masks = json.dumps(
                {str(path): why for path, why in result.invalid_masks.items()}
            )
            metadata = result.quality, invalid_masks, json.dumps(astuple(result.fov))
            values = (
                index,
                None,
                *metadata,
                result.descriptor,
                *map(result.png_files.get, _PNG_COLUMNS),
            )
            self._database.execute(
                f"INSERT INTO results VALUES (?{', ?' * (len(values) - 1)})", values
            )
        if (index + 1) % COMMIT_INTERVAL == 0:
            self._database.commit()

    def get_rejection(self, index: int) -> Rejection | None:
        """Return why the record at `index` was rejected, or None if it was not."""
        (rejection,) = self._select(index, "rejection")
        return rejection and Rejection(*json.loads(rejection))

    def get_descriptor(self, index: int) -> bytes:
        """Return the duplicate descriptor of an accepted record."""
        return self._select(index, "descriptor")[0]

    def get_quality(self, index: int) -> float:
        """Return the quality score of an accepted record."""
        return self._select(index, "quality")[0]

    def get_invalid_masks(self, index: int) -> dict[Path, Rejection]:
        """Return the mask files of an accepted record that were left out, with the reason."""
        invalid_masks = json.loads(self._select(index, "invalid_masks")[0])
        return {Path(path): Rejection(*rejection) for path, rejection in invalid_masks.items()}

    def get_fov(self, index: int) -> FieldOfView:
        """Return the field of view of an accepted record."""
        x, y, radius_x, radius_y, sides = json.loads(self._select(index, "fov")[0])
        return FieldOfView(x, y, radius_x, radius_y, Aperture(*sides))

    def get_png_files(self, index: int) -> dict[str, bytes]:
        """Return the PNG files of an accepted record, by column."""
        files = zip(_PNG_COLUMNS, self._select(index, ", ".join(_PNG_COLUMNS)), strict=True)
        return {column: png for column, png in files if png}

    def _select(self, index: int, columns: str) -> tuple:
        statement = f"SELECT {columns} FROM results WHERE id = ?"
        return self._database.execute(statement, (index,)).fetchone()
