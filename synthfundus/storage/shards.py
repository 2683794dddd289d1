"""The row type of real and synthetic datasets, and the Parquet shards that store it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..runtime.grades import UNGRADED, LabelScale
from .atomic_io import write_atomically
from .manifests import Manifest
from .png import decode_png

# `datasets` takes a second to import, which in-memory sampling would pay for nothing.
if TYPE_CHECKING:
    from datasets import Features

SPLITS = ("train", "validation", "test")
ROWS_PER_SHARD = 500
ROWS_PER_GROUP = 100
SHARD_DIRECTORY = "data"

_BINARY_COLUMNS = ("image", "mask", "tracing", "lesion_mask")


@dataclass(frozen=True)
class Sample:
    """One dataset row.

    Attributes:
        png: The PNG-encoded image.
        label: The grade, or `UNGRADED`.
        columns: The remaining columns, by name.
        mask: The PNG-encoded vessel mask with values 0 and 255, if the row has one.
        lesion_mask: A generated row's PNG-encoded lesion class ids: 0 none, 1 red and 2 bright.
            Annotations in prepared data have finer classes, and are plain bytes in `columns`.
    """

    png: bytes
    label: int
    columns: Mapping[str, Any] = field(default_factory=dict)
    mask: bytes | None = None
    lesion_mask: bytes | None = None

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> "Sample":
        """Build a sample from a Parquet row, which it consumes."""
        image, label, mask = row.pop("image"), row.pop("label", UNGRADED), row.pop("mask", None)
        is_generated = isinstance(row.get("lesion_mask"), dict)
        lesion_mask = row.pop("lesion_mask")["bytes"] if is_generated else None
        return cls(image["bytes"], label, row, mask and mask["bytes"], lesion_mask)

    def to_row(self) -> dict[str, Any]:
        """Return the Parquet row, with images in the encoding of `datasets.Image`."""
        files = {"image": self.png, "mask": self.mask, "lesion_mask": self.lesion_mask}
        images = {name: png and {"bytes": png, "path": None} for name, png in files.items()}
        return {**images, "label": self.label, **self.columns}

    def decode_image(self) -> np.ndarray:
        """Return the (height, width, 3) uint8 image."""
        return decode_png(self.png)

    def decode_mask(self) -> np.ndarray | None:
        """Return the (height, width) uint8 vessel mask, if the row has one."""
        return None if self.mask is None else decode_png(self.mask)


def build_features(
    columns: Mapping[str, Any], paired: bool, classes: LabelScale | None
) -> "Features":
    """Return a shard schema: `image`, `mask` if `paired`, `label` if `classes`, then `columns`."""
    from datasets import ClassLabel, Features
    from datasets import Image as ImageFeature

    mask = {"mask": ImageFeature()} if paired else {}
    label = {"label": ClassLabel(names=list(classes))} if classes else {}
    return Features(image=ImageFeature(), **mask, **label, **columns)


def get_shard_name(split: str, index: int) -> str:
    """Return the file name of a split's shard."""
    return f"{split}-{index:05d}.parquet"


def get_shard_ranges(row_count: int) -> list[range]:
    """Partition a split's row indices into shards."""
    starts = range(0, row_count, ROWS_PER_SHARD)
    return [range(row_count)[start : start + ROWS_PER_SHARD] for start in starts]


def plan_shards(directory: Path, splits: Mapping[str, int]) -> dict[Path, range]:
    """Map each shard path to its row indices, which run consecutively through all `splits`."""
    plan, offset = {}, 0
    for split, row_count in splits.items():
        for index, rows in enumerate(get_shard_ranges(row_count)):
            path = directory / SHARD_DIRECTORY / get_shard_name(split, index)
            plan[path] = range(offset + rows.start, offset + rows.stop)
        offset += row_count
    return plan


def get_shard_paths(directory: Path, manifest: Manifest, *splits: str) -> list[Path]:
    """Return the shards that `manifest` lists for `splits`, by default for all splits."""
    return [
        directory / name
        for split in splits or SPLITS
        for name in manifest.files
        if Path(name).name.startswith(f"{split}-")
    ]


def write_splits(
    directory: Path, splits: Mapping[str, int], samples: Iterator[Sample], schema: "Features"
) -> list[Path]:
    """Write `samples` to shards, given each split's row count, and return the shard paths."""
    plan = plan_shards(directory, splits)
    for path, rows in plan.items():
        write_shard(path, islice(samples, len(rows)), schema)
    return list(plan)


def write_shard(path: Path, samples: Iterable[Sample], schema: "Features") -> None:
    """Write one shard atomically."""
    rows = map(Sample.to_row, samples)
    options = {"compression": "none", "use_dictionary": False, "write_page_index": True}
    scalar_columns = [name for name in schema if name not in _BINARY_COLUMNS]
    with (
        write_atomically(path) as temporary_path,
        pq.ParquetWriter(
            temporary_path, schema.arrow_schema, write_statistics=scalar_columns, **options
        ) as writer,
    ):
        while row_group := list(islice(rows, ROWS_PER_GROUP)):
            writer.write_table(pa.Table.from_pylist(row_group, schema.arrow_schema))


def read_samples(paths: Iterable[Path]) -> Iterator[Sample]:
    """Stream the rows of the shards at `paths`."""
    for path in paths:
        with pq.ParquetFile(path) as shard:
            for row_group in shard.iter_batches(ROWS_PER_GROUP):
                yield from map(Sample.from_row, row_group.to_pylist())


def read_column(paths: Sequence[Path], name: str) -> list[Any]:
    """Read one column of all shards at `paths`."""
    return [value for path in paths for value in pq.read_table(path, columns=[name])[0].to_pylist()]


def read_features(path: Path) -> "Features":
    """Read the `datasets` schema that a shard embeds."""
    from datasets import Features

    return Features.from_arrow_schema(pq.read_schema(path))
