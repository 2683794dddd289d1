"""Local construction and verification of a set's Hub repository."""

import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from datasets.exceptions import DatasetsError

from ..generation.card import PREVIEW_FILENAME, SCRIPT_FILENAME, write_card
from ..generation.results_file import RESULTS_FILENAME
from ..runtime.errors import UserError
from ..runtime.logging import track_progress
from ..storage.checksums import compute_fingerprint
from ..storage.manifests import SetManifest
from ..storage.outputs import finalize_output, lock_output_directory, verify_files
from ..storage.shards import SHARD_DIRECTORY, get_shard_paths, read_features, read_samples
from .formats import FORMATS


def export_set(source: Path, manifest: SetManifest, target: Path) -> SetManifest:
    """Write a set's shards, card and extra files to `target`, and verify them.

    Args:
        source: The set's directory.
        manifest: Its manifest, with the export's `format`, `license` and `repo`.
        target: The output directory.

    Returns:
        The export's manifest.

    Raises:
        UserError: A source file is corrupt, or the export does not read back identically.
    """
    verify_files(source, manifest)
    shard_format, source_shards = FORMATS[manifest.format], get_shard_paths(source, manifest)
    # A directory per set, so that an upload never overwrites shards that are being streamed.
    shard_directory = (
        target / SHARD_DIRECTORY / compute_fingerprint([manifest.files, manifest.format])[:12]
    )
    shards = [shard_directory / (shard.stem + shard_format.suffix) for shard in source_shards]
    extra_files = [source / PREVIEW_FILENAME]
    if (source / RESULTS_FILENAME).exists():
        extra_files.append(source / RESULTS_FILENAME)
    if manifest.graded:
        extra_files.append(Path(__file__).with_name(SCRIPT_FILENAME))
    with lock_output_directory(target, "set", compute_fingerprint(manifest)) as header:
        with track_progress("Exporting") as update_progress:
            for index, source_shard in enumerate(source_shards):
                shard_format.convert_shard(source_shard, shards[index])
                update_progress(index + 1, len(shards))
        # An earlier export may hold results that have since been deleted from the set.
        (target / RESULTS_FILENAME).unlink(missing_ok=True)
        copies = [shutil.copyfile(path, target / path.name) for path in extra_files]
        features = shard_format.convert_features(read_features(source_shards[0]))
        write_card(target, manifest, shards, features)
        try:
            _verify_export(target, source_shards, manifest)
        except (ValueError, DatasetsError, tarfile.TarError) as error:
            raise UserError(
                f"The export does not read back as it was written ({type(error).__name__}), so "
                "nothing was uploaded; check the disk, and publish again."
            ) from error
        return finalize_output(target, header, [*shards, *copies], manifest)


def _verify_export(directory: Path, source_shards: list[Path], manifest: SetManifest) -> None:
    """Compare every value that `datasets` reads: a wrong card or truncated tar fails silently."""
    shard_format, count = FORMATS[manifest.format], manifest.count
    with (
        tempfile.TemporaryDirectory(dir=directory, prefix=".") as cache,
        track_progress("Verifying") as update_progress,
    ):
        for streaming in (False, True):
            loaded = datasets.load_dataset(str(directory), streaming=streaming, cache_dir=cache)
            splits = [loaded[split] for split in manifest.splits]
            if streaming:
                for column in splits[0].features.keys() & shard_format.image_columns:
                    splits = [s.cast_column(column, datasets.Image(decode=False)) for s in splits]
            rows = chain(*splits) if streaming else _iter_cached_rows(splits)
            loaded_samples = map(shard_format.parse_row, rows)
            pairs = zip(read_samples(source_shards), loaded_samples, strict=True)
            for row, (expected, actual) in enumerate(pairs):
                if expected != actual:
                    raise ValueError(f"row {row} differs")
                update_progress(streaming * count + row + 1, 2 * count)


def _iter_cached_rows(splits: list[datasets.Dataset]) -> Iterator[dict[str, Any]]:
    """Read the Arrow files that back `splits`, one record batch at a time.

    Iterating a `Dataset` goes through a memory map, which leaves the whole set resident.
    """
    for cache_file in chain.from_iterable(split.cache_files for split in splits):
        with pa.OSFile(cache_file["filename"]) as file:
            for batch in pa.ipc.open_stream(file):
                yield from batch.to_pylist()
