"""Prepared data reduced to the size of a small clinic's, with the whole test split."""

from collections import Counter
from itertools import compress

import numpy as np

from ..runtime.errors import UserError
from ..runtime.grades import UNGRADED
from ..storage.checksums import compute_fingerprint
from ..storage.manifests import DataManifest
from ..storage.outputs import finalize_output, lock_output_directory
from ..storage.shards import (
    SPLITS,
    get_shard_paths,
    read_column,
    read_features,
    read_samples,
    write_splits,
)
from ..storage.workspace import Workspace
from .prepared import PreparedDataset


def create_clinic_subset(
    dataset: PreparedDataset, image_count: int, workspace: Workspace
) -> PreparedDataset:
    """Write or reuse a subset with at most `image_count` graded training images of whole patients.

    Raises:
        UserError: If `image_count` is not between 1 and the number of graded training images.
    """
    manifest = dataset.manifest
    if not 0 < image_count <= (max_count := sum(manifest.counts["train"])):
        raise UserError(f"--clinic must be between 1 and {max_count}, got {image_count}.")
    fingerprint = compute_fingerprint(["clinic", manifest.files, manifest.sources, image_count])
    name = f"{dataset.path.name[:100]}-{image_count}-{fingerprint[:8]}"
    directory = workspace.get_output_directory("data", name, None)
    with lock_output_directory(directory, "data", fingerprint) as header:
        if header.complete:
            return PreparedDataset.open(directory)
        shards = get_shard_paths(dataset.path, manifest, "train", "test")
        grades, groups = (np.array(read_column(shards, name)) for name in ("label", "group"))
        is_graded, is_test = grades != UNGRADED, np.arange(len(grades)) >= dataset.get_split_size()
        # The counter keeps the order in which `prepare` shuffled the patients.
        group_sizes = Counter(groups[is_graded & ~is_test].tolist())
        patients = [*compress(group_sizes, np.cumsum([*group_sizes.values()]) <= image_count)]
        row_masks = {
            "train": is_graded & np.isin(groups, patients) & ~is_test,
            "test": is_graded & is_test,
        }
        files = write_splits(
            directory,
            {split: int(mask.sum()) for split, mask in row_masks.items()},
            compress(read_samples(shards), row_masks["train"] | row_masks["test"]),
            read_features(shards[0]),
        )
        counts = {
            split: np.bincount(
                grades[row_masks.get(split, [])], minlength=len(dataset.classes)
            ).tolist()
            for split in SPLITS
        }
        content = DataManifest(
            size=manifest.size,
            sources=manifest.sources,
            auto_split_sources=manifest.auto_split_sources,
            classes=dataset.classes,
            counts=counts,
            kept=sum(map(sum, counts.values())),
            rejected=0,
            rejections={},
        )
        return PreparedDataset(directory, finalize_output(directory, header, files, content))
