"""The classifier's inputs, and a cache of what its frozen layers compute from them."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ...runtime.device import DeviceContext, get_chunk_size, to_device
from ...runtime.logging import track_progress
from ...runtime.seeding import fork_seeded_rng
from ...transforms.augmentation import AugmentationConfig
from ...transforms.batch import ImageBatch
from ...transforms.normalization import NORMALIZATIONS
from .pools import ImagePool

_AUGMENTATION = AugmentationConfig(crop_scale=(0.9, 1.1), color_jitter=0.2, contrast_jitter=0)
_NORMALIZATION = NORMALIZATIONS["flat"]
# A small pool gets more views of each image. A view of ResNet-18's second stage takes 256 KiB.
_VIEWS_PER_POOL, _MIN_VIEW_COUNT, _MAX_VIEW_COUNT = 6000, 2, 8


def augment_images(images: ImageBatch) -> Tensor:
    """Return a random contrast-normalized view of each image."""
    return _NORMALIZATION.augment(images, _AUGMENTATION)


def iter_normalized_batches(pool: ImagePool, device_context: DeviceContext) -> Iterator[Tensor]:
    """Yield the images of `pool` in order, contrast-normalized and without augmentation."""
    for images in _iter_batches(pool, device_context):
        yield _NORMALIZATION.normalize(images)[0]


def _iter_batches(pool: ImagePool, device_context: DeviceContext) -> Iterator[ImageBatch]:
    return pool.dataset.iter_batches(get_chunk_size(device_context.device), device_context.device)


@dataclass(frozen=True)
class ActivationCache:
    """Runs `network` once on each pool, and maps the results from temporary files."""

    network: nn.Module
    device_context: DeviceContext
    directory: Path
    _arrays: dict[tuple[str, int], np.ndarray] = field(default_factory=dict)

    def sample_views(self, pool: ImagePool, indices: Tensor) -> Tensor:
        """Return the activations of a random view of each image at `indices`."""
        view_count = _VIEWS_PER_POOL // len(pool.dataset)
        view_count = min(max(view_count, _MIN_VIEW_COUNT), _MAX_VIEW_COUNT)
        views = torch.randint(view_count, indices.shape)
        return self._to_tensor(self._load(pool, view_count)[indices.numpy(), views.numpy()])

    def iter_originals(self, pool: ImagePool, batch_size: int) -> Iterator[Tensor]:
        """Yield the activations of all images in order, without augmentation."""
        activations = self._load(pool, 1)[:, 0]
        for start in range(0, len(activations), batch_size):
            yield self._to_tensor(activations[start : start + batch_size])

    def _to_tensor(self, activations: np.ndarray) -> Tensor:
        tensor = to_device(torch.from_numpy(activations), self.device_context.device)
        return tensor.movedim(-1, 1).to(
            self.device_context.dtype if tensor.ndim > 2 else torch.float
        )

    @torch.no_grad()
    def _load(self, pool: ImagePool, view_count: int) -> np.ndarray:
        """Return float16 (images, views, ..., channels). View 0 is not augmented."""
        key, start, image_count = (pool.fingerprint, view_count), 0, len(pool.dataset)
        if key in self._arrays:
            return self._arrays[key]
        array = None
        # Not the pool's fingerprint, which changes when a directory of images is moved or copied.
        with (
            fork_seeded_rng("views", image_count),
            track_progress("Running the backbone") as update,
        ):
            for images in _iter_batches(pool, self.device_context):
                views = [_NORMALIZATION.normalize(images)[0]]
                views += [augment_images(images) for _ in range(1, view_count)]
                with self.device_context.autocast():
                    outputs = torch.stack([self.network(x).movedim(1, -1) for x in views], 1)
                if array is None:
                    with tempfile.TemporaryFile(dir=self.directory) as file:
                        shape = image_count, *outputs.shape[1:]
                        array = np.memmap(file, np.float16, "w+", shape=shape)
                array[start : start + len(images)] = outputs.half().cpu().numpy()
                update(start := start + len(images), image_count)
        return self._arrays.setdefault(key, np.asarray(array))
