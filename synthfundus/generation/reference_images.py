"""Real eyes, besides a model's training images, that `filter` must keep out of a set."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..datasets.images import DecodedImage, collate_images, decode_samples
from ..datasets.prepared import PreparedDataset
from ..datasets.sources import ImageSource
from ..filters.copy_search import DESCRIPTOR_KEY, build_copy_index, render_vessel_masks
from ..ingest.attribution import describe_sources, load_terms
from ..ingest.dataset_import import DataSource
from ..ingest.directory_source import DirectorySource
from ..ingest.discovery import discover_records
from ..ingest.file_listing import list_files
from ..ingest.lookup import resolve_real_path, resolve_reference_dataset
from ..ingest.records import SourceRecord
from ..ingest.source_digest import compute_source_digest
from ..model.lineage import list_unindexed_models
from ..runtime.errors import UserError
from ..runtime.logging import log_info
from ..storage.checksums import compute_fingerprint
from ..storage.manifests import CopyCheckRecord, SourceCredit, TrainingData
from ..storage.outputs import get_output_kind, verify_files
from ..storage.shards import get_shard_paths, read_samples
from ..storage.tensor_io import TensorDict, load_or_compute_tensors, load_tensors, save_tensors
from ..storage.workspace import Workspace
from ..transforms.descriptors import compute_descriptors

_COUNTERFACTUAL_DIRECTORY = "edited-eyes"
_INDEX_RESOLUTION = 256
_BATCH_SIZE = 64


class ReferenceIndex(NamedTuple):
    """The descriptors of the `--real` photographs and, for a set of pairs, of their masks.

    `verified_data` has the checksums of the generator's training data that they are known to cover.
    """

    fingerprint: str
    descriptors: Tensor
    mask_descriptors: list[Tensor]
    record: CopyCheckRecord
    verified_data: list[str]


class _Photographs(NamedTuple):
    """Prepared or raw photographs, decoded lazily. Only prepared data has a `checksum`."""

    fingerprint: str
    images: Iterable[DecodedImage]
    pairs: Iterable[DecodedImage]
    sources: list[SourceCredit]
    source_digest: str | None
    checksum: str | None = None


def load_reference_index(
    workspace: Workspace, real: DataSource, source: ImageSource
) -> ReferenceIndex:
    """Index every photograph that `--real` names, including any test split.

    Args:
        workspace: Resolves `real`, and caches the descriptors.
        real: Prepared data, or any source of raw photographs.
        source: The images that will be searched.

    Raises:
        UserError: If `real` has no usable photograph, or is a part of `source`.
    """
    path = resolve_real_path(workspace, real)
    generator = source.manifest.model if source.manifest else None
    if source.manifest is None and path.is_relative_to(source.path):
        raise UserError(
            f"--real {real} is all or part of {source.path}, which therefore holds real "
            "photographs; give a directory of only synthetic images to filter."
        )
    if not get_output_kind(path):
        photographs = _open_directory(workspace, path, source.has_masks)
    else:
        dataset = resolve_reference_dataset(workspace, real, _INDEX_RESOLUTION, generator)
        photographs = _open_prepared(dataset)

    def compute_index() -> TensorDict:
        log_info(f"Indexing the photographs of {real}")
        if not (blocks := _index_images(photographs.images)):
            raise UserError(f"--real {real} has no readable fundus photograph.")
        return {DESCRIPTOR_KEY: torch.cat(blocks)}

    cache_path = workspace.cache_directory / f"index-{photographs.fingerprint[:16]}.safetensors"
    descriptors = load_or_compute_tensors(cache_path, compute_index)[DESCRIPTOR_KEY]
    count, checksum = len(descriptors), photographs.checksum
    unindexed = [model.data for model in list_unindexed_models(generator)] if generator else []
    verified = [data.checksum for data in unindexed if _covers_data(photographs, count, data)]
    if unindexed and not verified:
        log_info(f"--real {real} is searched, but it is not the generator's training data.")
    return ReferenceIndex(
        photographs.fingerprint,
        descriptors,
        _index_images(photographs.pairs, masks=True) if source.has_masks else [],
        CopyCheckRecord(count=count, sources=photographs.sources, checksum=checksum),
        verified,
    )


def register_counterfactual_sources(workspace: Workspace, name: str, pixels: Tensor) -> None:
    """Record uint8 images (count, height, width, 3) of a real eye, for `filter` to search.

    A counterfactual's PNG file is marked as one, but saving it again can drop the mark.
    """
    path = workspace.root / _COUNTERFACTUAL_DIRECTORY / f"{name}.safetensors"
    save_tensors(path, {DESCRIPTOR_KEY: compute_descriptors(pixels)[:, 0].half()})


def load_counterfactual_descriptors(workspace: Workspace) -> list[Tensor]:
    """Return the descriptors of every counterfactual that the workspace has recorded."""
    paths = sorted((workspace.root / _COUNTERFACTUAL_DIRECTORY).glob("*.safetensors"))
    return [descriptors for path in paths for descriptors in load_tensors(path).values()]


def _covers_data(photographs: _Photographs, count: int, data: TrainingData) -> bool:
    """Return whether the `count` indexed `photographs` include all that a model was trained on."""
    if photographs.checksum == data.checksum:
        return True
    # Prepared again with stricter options, the same sources can lack some of those images.
    used_count = sum([*data.training_counts, *data.validation_counts, *data.ungraded_counts])
    has_same_sources = data.source_digest and data.source_digest == photographs.source_digest
    return bool(has_same_sources) and count >= used_count


def _open_prepared(dataset: PreparedDataset) -> _Photographs:
    manifest, resolution = dataset.manifest, min(dataset.resolution, _INDEX_RESOLUTION)
    verify_files(dataset.path, manifest)
    shards, checksum = get_shard_paths(dataset.path, manifest), compute_fingerprint(manifest.files)
    images = decode_samples(read_samples(shards), resolution)
    pairs = decode_samples((sample for sample in read_samples(shards) if sample.mask), resolution)
    return _Photographs(checksum, images, pairs, manifest.sources, manifest.source_digest, checksum)


def _open_directory(workspace: Workspace, path: Path, needs_masks: bool) -> _Photographs:
    """Open every image file, since a generator may have seen those that `prepare` would reject."""
    try:
        discovered = {record.path: record for record in discover_records([path])}
    except UserError:
        if needs_masks:
            raise
        discovered = {}  # Missing or invalid labels do not matter to the search.
    mask_paths = {mask_path for record in discovered.values() for mask_path in record.mask_paths}
    records = [
        replace(discovered.get(file, SourceRecord(file, path)), grade=0, rejection_reason=None)
        for file in list_files(path).images
        if file not in mask_paths
    ]
    unpaired = [replace(r, vessel_annotation=None, lesion_annotation=()) for r in records]
    images = DirectorySource(path, unpaired, _INDEX_RESOLUTION)
    pairs = DirectorySource(path, [r for r in records if r.vessel_annotation], _INDEX_RESOLUTION)
    credits = describe_sources(discovered.values() or records, load_terms(workspace, [path]))
    return _Photographs(
        compute_fingerprint([images.fingerprint, pairs.fingerprint]),
        images.iter_images(_INDEX_RESOLUTION),
        pairs.iter_images(_INDEX_RESOLUTION),
        list(credits.values()),
        compute_source_digest([path]),
    )


def _index_images(images: Iterable[DecodedImage], masks: bool = False) -> list[Tensor]:
    batches = (collate_images(batch, torch.device("cpu")) for batch in batched(images, _BATCH_SIZE))
    return [build_copy_index([render_vessel_masks(b) if masks else b]) for b in batches]
