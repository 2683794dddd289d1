"""Prepared data of random textures, which costs as much to train on as photographs do."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from datasets import List, Value
from scipy import ndimage

from ..runtime.grades import ICDR
from ..storage.checksums import compute_checksums
from ..storage.manifests import DataManifest
from ..storage.png import encode_png
from ..storage.shards import Sample, build_features, write_splits
from ..transforms.fov import Aperture, get_aperture_mask
from .prepared import PreparedDataset

_APERTURE = Aperture(1, 1, 1, 1)
_MEAN_COLOR = 150, 80, 40
_COLUMNS = {
    "aperture": List(Value("float64"), 4),
    "field": List(Value("float64"), 4),
    "group": Value("int64"),
    "source": Value("string"),
    "lesion_mask": Value("binary"),
}


def write_synthetic_dataset(
    directory: Path, resolution: int, train_count: int, validation_count: int
) -> PreparedDataset:
    """Write image and mask shards, whose grades cycle, and return them as a dataset."""
    rng, fov_mask = np.random.default_rng(0), get_aperture_mask(_APERTURE, resolution)
    sizes = {"train": train_count, "validation": validation_count}
    grades = {split: np.arange(count) % len(ICDR) for split, count in sizes.items()}

    def iter_samples() -> Iterator[Sample]:
        for group, grade in enumerate(np.concatenate([*grades.values()]).tolist()):
            texture = ndimage.gaussian_filter(rng.normal(size=fov_mask.shape), 3)
            texture /= texture.std()
            pixels = rng.normal(_MEAN_COLOR, 10) * (1 + 0.1 * texture[..., None])
            image = (pixels.clip(0, 255) * fov_mask[..., None]).astype(np.uint8)
            mask = (255 * ((abs(texture) < 0.15) & fov_mask)).astype(np.uint8)
            columns = {
                "aperture": [*_APERTURE],
                "field": [resolution / 2] * 4,
                "group": group,
                "source": "synthetic",
                "lesion_mask": encode_png(
                    (2 * (texture > 2) + 3 * (texture < -2)).astype(np.uint8)
                ),
            }
            yield Sample(encode_png(image), grade, columns, encode_png(mask))

    shards = write_splits(directory, sizes, iter_samples(), build_features(_COLUMNS, True, ICDR))
    manifest = DataManifest(
        files=compute_checksums(directory, shards),
        size=resolution,
        kept=sum(sizes.values()),
        rejected=0,
        rejections={},
        counts={x: np.bincount(grades[x], minlength=len(ICDR)).tolist() for x in sizes},
        sources=[],
        auto_split_sources=[],
        pairs=sizes,
        lesion_masks=sizes,
    )
    return PreparedDataset(directory, manifest)
