"""Conversion of Hub ids, shard directories and `datasets` objects to directories of image files.

The files and their table are cached, and then take the same path as any other source.
"""

import csv
import io
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from datasets import ClassLabel, Dataset, DatasetDict, IterableDataset, Value, load_dataset
from datasets import Image as ImageFeature
from filelock import FileLock
from huggingface_hub import metadata_load
from pandas import DataFrame
from pandas.api.types import is_integer_dtype
from PIL import Image

from ..runtime.errors import UserError
from ..runtime.logging import log_info, track_progress
from ..runtime.paths import PathLike
from ..storage.atomic_io import write_text
from ..storage.checksums import compute_fingerprint
from ..storage.hub_download import download_repository, parse_repository_id
from ..storage.manifests import CARD_FILENAME
from ..storage.outputs import get_output_kind
from ..storage.workspace import Workspace
from .attribution import load_terms, save_terms
from .file_listing import walk_directory
from .filename_rules import strip_punctuation
from .image_io import strip_image_suffix
from .mask_pairing import count_mask_words

type DataSource = PathLike | Dataset | DatasetDict
type LabelSource = PathLike | DataFrame

_SHARD_SUFFIXES = (".parquet", ".tar")
# A repository of shards may also have a few figures for its card.
_MAX_FIGURE_COUNT = 8
# Columns that may hold a row's original file name, which can identify its patient.
_NAME_COLUMNS = ("filename", "file", "imagename", "imageid", "idcode", "key")

_Splits = Mapping[str, Dataset | IterableDataset]


def resolve_source_directory(workspace: Workspace, source: DataSource) -> Path:
    """Return an absolute directory that holds the image files of `source`.

    The source's licence, if it has one, becomes that directory's terms in `workspace`.

    Raises:
        UserError: The source cannot be downloaded or read, or has no single image column.
    """
    license_id = None
    if isinstance(source, Dataset | DatasetDict):
        splits = (
            source if isinstance(source, DatasetDict) else {str(source.split or "train"): source}
        )
        state = {str(name): dataset._fingerprint for name, dataset in splits.items()}
        directory = _unpack_cached(workspace, "dataset", state, splits)
        license_id = next((item.info.license for item in splits.values()), None)
    else:
        directory = Path(source).expanduser().resolve()
        name, repository_id = directory.name, parse_repository_id(source)
        if repository_id:
            directory = download_repository(repository_id, "dataset")
            if get_output_kind(directory):
                raise UserError(f"{repository_id} is a generated set; pass real photographs.")
        shards = _list_shards(directory)
        if repository_id or shards:
            license_id = _read_license(directory / CARD_FILENAME)
        if shards:
            paths = [*shards, *directory.glob(CARD_FILENAME)]
            stamps = [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
            directory = _unpack_cached(workspace, name, stamps, directory)
    if license_id and not load_terms(workspace, [directory]):
        save_terms(workspace, {directory: license_id})
    return directory


def resolve_label_table(workspace: Workspace, labels: LabelSource | None) -> Path | None:
    """Return the path of a label table. A DataFrame is written to the workspace's cache."""
    if not isinstance(labels, DataFrame):
        return Path(labels).expanduser() if labels else None
    # An index that only numbers the rows could be mistaken for numbered file names.
    has_index = any(labels.index.names) or not is_integer_dtype(labels.index)
    text = labels.to_csv(index=has_index, lineterminator="\n")
    path = workspace.cache_directory / "labels" / compute_fingerprint(text)[:16] / "DataFrame.csv"
    write_text(path, text)
    return path


def _list_shards(directory: Path) -> list[Path]:
    """Return the shards of `directory`, or nothing if its data is in image files."""
    shards, image_count = [], 0
    for path in walk_directory(directory) if directory.is_dir() else ():
        image_count += strip_image_suffix(path.name) != path.name
        if image_count > _MAX_FIGURE_COUNT:
            return []
        if path.suffix in _SHARD_SUFFIXES and path.stem != "metadata":
            shards.append(path)
    return shards


def _read_license(card_path: Path) -> str | None:
    metadata = (metadata_load(card_path) if card_path.is_file() else None) or {}
    license_id = metadata.get("license_name") or metadata.get("license")
    return ", ".join(license_id) if isinstance(license_id, list) else license_id


def _unpack_cached(workspace: Workspace, name: str, state: object, source: _Splits | Path) -> Path:
    """Unpack `source` unless the cache has it, so that the result is either complete or absent."""
    parent = workspace.cache_directory / "sources" / compute_fingerprint(state)[:16]
    parent.mkdir(parents=True, exist_ok=True)
    directory, staging_directory = parent / name, parent / ".partial"
    with FileLock(parent / ".lock"):
        if directory.exists():
            return directory
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir()
        if not isinstance(source, Path):
            _write_splits(source, staging_directory)
            return staging_directory.rename(directory)
        log_info(f"Unpacking the shards of {source} into {directory}")
        try:
            _write_splits(load_dataset(str(source), streaming=True), staging_directory)
        except UserError:
            raise
        except Exception as error:  # Corrupt shards raise Arrow, tar, JSON and value errors.
            raise UserError(
                f"{source} does not load as Parquet or WebDataset shards "
                f"({' '.join(str(error).split())[:300]}); if it holds plain archives, unpack them."
            ) from error
        return staging_directory.rename(directory)


def _write_splits(splits: _Splits, directory: Path) -> None:
    """Write `SPLIT/images/NAME`, `SPLIT/MASK_COLUMN/NAME` and a table of the other columns."""
    rows = []
    for split, dataset in splits.items():
        for row in _write_images(dataset, directory, _sanitize_name(str(split))):
            # A lone training split is only the default name for all of the data.
            rows.append(row if list(splits) == ["train"] else row | {"split": split})
    with (directory / "columns.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows(rows)


def _write_images(
    dataset: Dataset | IterableDataset, directory: Path, split: str
) -> Iterator[dict[str, Any]]:
    """Write the images and masks of `dataset`, and yield each row's other columns."""
    features = dataset.features or {}
    image_column, mask_columns = _find_image_columns(features)
    for column in (image_column, *mask_columns):
        if isinstance(features[column], ImageFeature):
            dataset = dataset.cast_column(column, ImageFeature(decode=False))
    row_count = len(dataset) if isinstance(dataset, Dataset) else None
    stems: set[str] = set()
    with track_progress(f"Unpacking {split}") as update_progress:
        for index, row in enumerate(dataset.with_format(None)):
            cells = _get_scalar_cells(row, features)
            stem = _get_original_stem(row[image_column], cells)
            stem = stem if stem and stem.casefold() not in stems else f"row{index}"
            stems.add(stem.casefold())
            for column in (image_column, *mask_columns):
                subdirectory = "images" if column == image_column else _sanitize_name(column)
                # Only the caller's own objects may refer to local files.
                if content := _read_content(row[column], allow_paths=row_count is not None):
                    path = directory / split / subdirectory / f"{stem}{_get_suffix(content)}"
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(content)
            cells.pop("image_path", None)
            yield {"image_path": f"{split}/images/{stem}", **cells}
            if row_count:
                update_progress(index + 1, row_count)


def _find_image_columns(features: Mapping[str, Any]) -> tuple[str, list[str]]:
    columns = [name for name, feature in features.items() if isinstance(feature, ImageFeature)]
    # Parquet files from other libraries have no `datasets` features.
    columns = columns or [
        name
        for name, feature in features.items()
        if feature == Value("binary") or (isinstance(feature, dict) and "bytes" in feature)
    ]
    masks = [name for name in columns if count_mask_words(Path(_sanitize_name(name)))]
    images = [name for name in columns if name not in masks]
    if len(images) != 1:
        raise UserError(
            f"A dataset needs exactly one image column besides its masks, got {images} among "
            f"{list(features)}; select one, or unpack the source if it is a plain archive."
        )
    return images[0], masks


def _get_scalar_cells(row: Mapping[str, Any], features: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row's text and numbers, with class names instead of their indices."""
    cells: dict[str, Any] = {}
    for name, value in row.items():
        feature, column = features.get(name), "label" if name == "cls" else name
        if name == "json" and isinstance(value, dict):  # WebDataset's metadata member.
            cells = _get_scalar_cells(value, feature if isinstance(feature, dict) else {}) | cells
        elif isinstance(feature, ClassLabel):
            cells[column] = "" if value in (None, -1) else feature.names[value]
        elif isinstance(value, str | int | float) and name != "__url__":
            cells[column] = value
    return cells


def _get_original_stem(image: object, cells: Mapping[str, Any]) -> str:
    by_key = {strip_punctuation(name): value for name, value in cells.items()}
    names = [by_key.get(key) for key in _NAME_COLUMNS]
    name = next(filter(None, [*names, image.get("path") if isinstance(image, dict) else None]), "")
    return _sanitize_name(strip_image_suffix(re.split(r"[/\\]", str(name))[-1]))


def _read_content(image: Any, allow_paths: bool) -> bytes | None:
    if not isinstance(image, dict):
        return image
    if image["bytes"] is None and allow_paths and Path(image["path"]).is_file():
        return Path(image["path"]).read_bytes()
    return image["bytes"]


def _get_suffix(content: bytes) -> str:
    """Return the extension of an image's format. Preprocessing reports one that is unreadable."""
    with suppress(Exception), Image.open(io.BytesIO(content)) as image:
        return f".{image.format}".lower()
    return ".dcm" if content[128:132] == b"DICM" else ".png"


def _sanitize_name(name: str) -> str:
    return re.sub(r"[^\w\- ]", "_", name).strip("_ ")[:60]
