"""Local exports of a set or of prepared data: an ImageFolder tree, or WebDataset shards."""

import csv
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from datasets import DatasetInfo, Features
from datasets.info import DatasetInfosDict
from PIL import Image

from ..generation.card import PREVIEW_FILENAME, write_card
from ..runtime.errors import UserError
from ..runtime.grades import UNGRADED
from ..runtime.logging import track_progress
from ..storage.manifests import DataManifest, SetManifest
from ..storage.outputs import get_output_kind, read_manifest
from ..storage.png import decode_png
from ..storage.shards import (
    SHARD_DIRECTORY,
    SPLITS,
    Sample,
    get_shard_paths,
    read_features,
    read_samples,
)
from .formats import convert_to_tar_features, write_tar_shard

# Shard column -> exported column, for real photographs.
_PHOTOGRAPH_COLUMNS = {"group": "patient", "source": "source", "file": "original"}


@dataclass(frozen=True)
class ExportSource:
    """A set or prepared data, restricted to the samples and columns that are exported.

    Attributes:
        directory: The source's directory.
        manifest: Its manifest.
        graded: If true, samples without a grade are skipped.
        counts: The number of exported samples per grade, or one total if not `graded`.
    """

    directory: Path
    manifest: DataManifest | SetManifest
    graded: bool
    counts: list[int]

    @classmethod
    def open(cls, directory: Path) -> "ExportSource":
        """Open `directory`, or raise `UserError` if it holds no Parquet set or prepared data."""
        if get_output_kind(directory) == "data":
            data = read_manifest(directory, DataManifest)
            counts = [sum(per_split) for per_split in zip(*data.counts.values(), strict=True)]
            return cls(directory, data, any(counts), counts if any(counts) else [data.kept])
        manifest = read_manifest(directory, SetManifest)
        if manifest.format != "parquet":
            raise UserError(
                f"{directory} is a WebDataset export; pass the set that it was made from."
            )
        return cls(directory, manifest, manifest.graded, manifest.counts)

    @property
    def is_real(self) -> bool:
        return isinstance(self.manifest, DataManifest)

    def list_shards(self) -> list[tuple[str, Path]]:
        """Return the split and path of each Parquet shard."""
        return [
            (split, shard)
            for split in SPLITS
            for shard in get_shard_paths(self.directory, self.manifest, split)
        ]

    def get_features(self) -> Features:
        """Return the schema of the exported samples."""
        features = read_features(self.list_shards()[0][1])
        if not self.is_real:
            return features
        kept = ["image", "mask", "label"] if self.graded else ["image", "mask"]
        return Features(
            {name: features[name] for name in kept if name in features}
            | {title: features[name] for name, title in _PHOTOGRAPH_COLUMNS.items()}
        )

    def iter_samples(self, shard: Path) -> Iterator[Sample]:
        """Stream the exported samples of `shard`."""
        for sample in read_samples([shard]):
            if not self.is_real:
                yield sample
            elif sample.label != UNGRADED or not self.graded:
                columns = {title: sample.columns[n] for n, title in _PHOTOGRAPH_COLUMNS.items()}
                yield replace(sample, columns=columns)


def write_image_folder(source: ExportSource, directory: Path) -> None:
    """Write one PNG file per sample into a directory per grade, and labels.csv."""
    shards, features = source.list_shards(), source.get_features()
    has_split_directories = source.is_real or len({split for split, _ in shards}) > 1
    columns = [name for name in ("image", "mask", "lesion_mask", "label") if name in features] + [
        "split"
    ]
    columns += [name for name in features if name not in columns]
    with (
        (directory / "labels.csv").open("w", newline="", encoding="utf-8") as table,
        track_progress("Exporting") as update_progress,
    ):
        writer, row_count = csv.DictWriter(table, columns), 0
        writer.writeheader()
        for split, shard in shards:
            root = directory / split if has_split_directories else directory
            # Empty directories too, because ImageFolder numbers the directories that exist.
            for name in source.manifest.classes.grades if source.graded else ["ungraded"]:
                (root / str(name)).mkdir(parents=True, exist_ok=True)
            for sample in source.iter_samples(shard):
                class_name = str(sample.label) if source.graded else "ungraded"
                row = _write_sample(sample, root / class_name / f"{row_count:07d}.png", directory)
                writer.writerow(row | {"split": split})
                row_count += 1
                update_progress(row_count, sum(source.counts))


def write_webdataset(source: ExportSource, directory: Path) -> None:
    """Write one tar file per shard, and a card that declares their features to `datasets`."""
    shards, tar_paths = source.list_shards(), []
    with track_progress("Exporting") as update_progress:
        for completed, (_, shard) in enumerate(shards, 1):
            if samples := list(source.iter_samples(shard)):
                tar_paths.append(directory / SHARD_DIRECTORY / f"{shard.stem}.tar")
                write_tar_shard(tar_paths[-1], samples)
            update_progress(completed, len(shards))
    features = convert_to_tar_features(source.get_features())
    if isinstance(source.manifest, SetManifest):
        shutil.copyfile(source.directory / PREVIEW_FILENAME, directory / PREVIEW_FILENAME)
        manifest = source.manifest.model_copy(update={"format": "webdataset"})
        write_card(directory, manifest, tar_paths, features)
    else:
        DatasetInfosDict(default=DatasetInfo(features=features)).write_to_directory(str(directory))


EXPORT_WRITERS: dict[str, Callable[[ExportSource, Path], None]] = {
    "imagefolder": write_image_folder,
    "webdataset": write_webdataset,
}


def write_export(source: ExportSource, directory: Path, export_format: str) -> None:
    """Write `source` to the locked `directory`, without replacing any file in it.

    The export is staged and then moved, so that an interrupted run shows no partial output that a
    user could edit before the next run.
    """
    staging_directory = directory / ".partial"
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir()
    EXPORT_WRITERS[export_format](source, staging_directory)
    for path in list(staging_directory.iterdir()):
        if not (directory / path.name).exists():
            path.rename(directory / path.name)
    shutil.rmtree(staging_directory)


def _write_sample(sample: Sample, path: Path, directory: Path) -> dict[str, object]:
    """Write the image and any mask, and return their row of labels.csv."""
    path.write_bytes(sample.png)
    row = {name: _escape_formula(value) for name, value in sample.columns.items()}
    row["image"] = path.relative_to(directory).as_posix()
    masks = ("mask", "mask", sample.mask), ("lesion_mask", "lesions", sample.lesion_mask)
    for column, suffix, png in masks:
        if png:
            mask_path = path.with_name(f"{path.stem}_{suffix}.gif")  # ImageFolder ignores GIF.
            Image.fromarray(decode_png(png)).save(mask_path, optimize=False)
            row[column] = mask_path.relative_to(directory).as_posix()
    return row if sample.label == UNGRADED else row | {"label": sample.label}


def _escape_formula(value: object) -> object:
    """Prevent a spreadsheet from evaluating a text cell as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
