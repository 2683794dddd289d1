"""The shard formats of a published set: Parquet and WebDataset."""

import json
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import webdataset
from datasets import Features, Value

from ..runtime.grades import UNGRADED
from ..storage.atomic_io import write_atomically
from ..storage.shards import Sample, read_samples

# Parquet column -> tar member suffix.
_MEMBER_SUFFIXES = {
    "image": "png",
    "mask": "mask.png",
    "lesion_mask": "lesion_mask.png",
    "label": "cls",
}


@dataclass(frozen=True)
class ShardFormat:
    """How to write shards of one format, and how `datasets` reads them.

    Attributes:
        suffix: The file suffix of a shard.
        image_columns: The names of the image and mask columns.
        convert_shard: Writes a Parquet shard (first argument) to a path in this format.
        convert_features: Maps the Parquet shards' features to this format's.
        parse_row: Converts a row from `datasets`, with undecoded images, to a `Sample`.
    """

    suffix: str
    image_columns: tuple[str, ...]
    convert_shard: Callable[[Path, Path], None]
    convert_features: Callable[[Features], Features]
    parse_row: Callable[[dict[str, Any]], Sample]


def _copy_shard(source: Path, target: Path) -> None:
    with write_atomically(target) as temporary_path:
        shutil.copyfile(source, temporary_path)


def write_tar_shard(path: Path, samples: Iterable[Sample]) -> None:
    """Write one WebDataset shard atomically."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("wb") as file,
        # A fixed mtime makes the output deterministic.
        webdataset.TarWriter(file, encoder=False, mtime=0) as writer,
    ):
        for row, sample in enumerate(samples):
            members = {
                "__key__": f"{path.stem}-{row:03d}",
                "png": sample.png,
                "mask.png": sample.mask,
                "lesion_mask.png": sample.lesion_mask,
                "cls": None if sample.label == UNGRADED else str(sample.label).encode(),
                "json": json.dumps(sample.columns).encode(),
            }
            writer.write({suffix: member for suffix, member in members.items() if member})


def _convert_to_tar(source: Path, target: Path) -> None:
    write_tar_shard(target, read_samples([source]))


def convert_to_tar_features(features: Features) -> Features:
    """Map a Parquet schema to the columns that `datasets` reads from its tar shards."""
    members = {
        suffix: features[name] for name, suffix in _MEMBER_SUFFIXES.items() if name in features
    }
    metadata = {name: feature for name, feature in features.items() if name not in _MEMBER_SUFFIXES}
    return Features(**members, json=metadata, __key__=Value("string"), __url__=Value("string"))


def _parse_tar_row(row: dict[str, Any]) -> Sample:
    members = {name: row[suffix] for name, suffix in _MEMBER_SUFFIXES.items() if suffix in row}
    return Sample.from_row(members | row["json"])


FORMATS = {
    "parquet": ShardFormat(
        ".parquet",
        ("image", "mask", "lesion_mask"),
        _copy_shard,
        lambda features: features,
        Sample.from_row,
    ),
    "webdataset": ShardFormat(
        ".tar",
        ("png", "mask.png", "lesion_mask.png"),
        _convert_to_tar,
        convert_to_tar_features,
        _parse_tar_row,
    ),
}
