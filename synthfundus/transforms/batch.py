"""The image batch that networks, transforms and filters exchange."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.device import get_chunk_size, to_device
from .fov import Aperture, is_inside_aperture, resize_fov_image

# Red lesions (microaneurysms, haemorrhages), then bright lesions (hard and soft exudates).
LESION_CHANNEL_COUNT = 2


@dataclass(frozen=True)
class ImageBatch:
    """Square fundus images, each centred on its field of view (FOV) and black outside it.

    Attributes:
        pixels: uint8 RGB, (batch, resolution, resolution, 3).
        apertures: The `Aperture` of each FOV, (batch, 4).
        vessel_masks: For pairs, the vessel fraction of each pixel, (batch, 1, resolution,
            resolution).
        lesion_masks: The red and the bright lesion fraction of each pixel, (batch, 2, resolution,
            resolution).
    """

    pixels: Tensor
    apertures: Tensor
    vessel_masks: Tensor | None = None
    lesion_masks: Tensor | None = None

    def __len__(self) -> int:
        return len(self.pixels)

    @property
    def resolution(self) -> int:
        """The width and height in pixels."""
        return self.pixels.shape[1]

    def get_fov_masks(self) -> Tensor:
        """Return float masks (batch, 1, resolution, resolution) that are 1 inside the FOV.

        Callers share one tensor, and must not modify it.
        """
        return self._fov_masks

    @cached_property
    def _fov_masks(self) -> Tensor:
        return build_fov_masks(self.apertures, self.resolution, self.pixels.device)

    def require_vessel_masks(self) -> Tensor:
        """Return `vessel_masks`, which must be present."""
        assert self.vessel_masks is not None
        return self.vessel_masks

    def list_masks(self) -> list[Tensor]:
        """Return the vessel masks and then the lesion masks, omitting those that are absent."""
        return [masks for masks in (self.vessel_masks, self.lesion_masks) if masks is not None]

    def select(self, indices: Tensor | slice) -> "ImageBatch":
        """Return the images at `indices`."""
        rows = indices if isinstance(indices, slice) else to_device(indices, self.pixels.device)
        masks = self._map_masks(lambda masks: masks[rows])
        return ImageBatch(self.pixels[rows], self.apertures[indices], *masks)

    def to(self, device: torch.device) -> "ImageBatch":
        """Return the pixels and masks on `device`. The apertures stay on the host."""
        masks = self._map_masks(lambda masks: to_device(masks, device))
        return ImageBatch(to_device(self.pixels, device), self.apertures, *masks)

    def iter_chunks(self) -> Iterator["ImageBatch"]:
        """Yield sub-batches that are small enough for full-resolution work on their device."""
        chunk_size = get_chunk_size(self.pixels.device)
        for start in range(0, len(self), chunk_size):
            yield self.select(slice(start, start + chunk_size))

    def resize(self, resolution: int) -> "ImageBatch":
        """Return the images (Lanczos) and their masks resampled to `resolution`."""
        if resolution == self.resolution:
            return self
        if self.pixels.device.type == "cpu":  # Pillow is faster there than dense matrices.
            rows = zip(self.pixels.numpy(), self.apertures.tolist(), strict=True)
            arrays = [
                resize_fov_image(image, Aperture(*extents), resolution) for image, extents in rows
            ]
            pixels = torch.from_numpy(np.stack(arrays))
        else:
            weights = build_lanczos_matrix(self.resolution, resolution, self.pixels.device)
            # Pillow also rounds between the horizontal and the vertical pass.
            levels = (self.pixels.permute(0, 3, 1, 2).float() @ weights.T).round().clamp(0, 255)
            levels = (weights @ levels).round().clamp(0, 255)
            levels *= build_fov_masks(self.apertures, resolution, levels.device)
            pixels = levels.byte().permute(0, 2, 3, 1).contiguous()
        images = ImageBatch(pixels, self.apertures)
        return images.with_masks_of(self)

    def with_vessel_masks(self, vessel_masks: Tensor) -> "ImageBatch":
        """Return a copy with `vessel_masks` (batch, 1, any, any), resampled and cut to the FOV."""
        return replace(self, vessel_masks=self._fit_masks(vessel_masks))

    def with_lesion_masks(self, lesion_masks: Tensor) -> "ImageBatch":
        """Return a copy with `lesion_masks` (batch, 2, any, any), resampled and cut to the FOV."""
        return replace(self, lesion_masks=self._fit_masks(lesion_masks))

    def with_masks_of(self, other: "ImageBatch") -> "ImageBatch":
        """Return a copy with the masks of `other`, resampled and cut to the FOV."""
        return ImageBatch(self.pixels, self.apertures, *other._map_masks(self._fit_masks))

    def _map_masks(self, transform: Callable[[Tensor], Tensor]) -> list[Tensor | None]:
        return [None if x is None else transform(x) for x in (self.vessel_masks, self.lesion_masks)]

    def _fit_masks(self, masks: Tensor) -> Tensor:
        if masks.shape[-1] > self.resolution:
            masks = F.adaptive_avg_pool2d(masks, self.resolution)
        elif masks.shape[-1] < self.resolution:
            masks = F.interpolate(masks, self.resolution, mode="bicubic").clamp(0, 1)
        return masks * self.get_fov_masks()


def build_fov_masks(
    apertures: Tensor, resolution: int, device: torch.device | None = None
) -> Tensor:
    """Rasterize apertures.

    Args:
        apertures: (batch, 4).
        resolution: The masks' width in pixels.
        device: The masks' device; by default that of `apertures`.

    Returns:
        Float masks (batch, 1, resolution, resolution): 1 inside the FOV and 0 outside.
    """
    device = device or apertures.device
    x = (torch.arange(resolution, dtype=torch.float64, device=device) + 0.5) * 2 / resolution - 1
    extents: Any = to_device(apertures, device).T[..., None, None, None]
    return is_inside_aperture(x, x[:, None], Aperture(*extents)).float()


def build_pixel_axis(resolution: int, device: torch.device) -> Tensor:
    """Return the pixel centres (resolution,) along one axis, in FOV radii from -1 to 1."""
    return (torch.arange(resolution, device=device) + 0.5) * 2 / resolution - 1


def undo_fov_crop(maps: Tensor, fov: Sequence[float], shape: tuple[int, ...]) -> np.ndarray:
    """Resample a map of the cropped field of view onto the original photograph's pixels.

    Args:
        maps: (1, 1, resolution, resolution).
        fov: The field of view's center x and y, and its two radii, in original pixels.
        shape: The original (height, width), which is also the shape of the result.
    """
    center_x, center_y, radius_x, radius_y = fov
    y, x = (torch.arange(length) + 0.5 for length in shape)
    grid = torch.meshgrid((x - center_x) / radius_x, (y - center_y) / radius_y, indexing="xy")
    return F.grid_sample(maps, torch.stack(grid, 2)[None], align_corners=False)[0, 0].numpy()


@cache
def build_lanczos_matrix(source: int, target: int, device: torch.device) -> Tensor:
    """Return the antialiased Lanczos-3 weights (target, source) that resample one axis."""
    scale = source / target
    centers = (torch.arange(target)[:, None] + 0.5) * scale
    offsets = (torch.arange(source) + 0.5 - centers) / max(scale, 1)
    weights = offsets.sinc() * (offsets / 3).sinc() * (offsets.abs() < 3)
    return (weights / weights.sum(1, keepdim=True)).to(device)
