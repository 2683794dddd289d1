"""Acquisition parameters: the properties of a photograph that are unrelated to disease.

The denoiser is conditioned on all but the sharpness. Generation samples them independently of the
grade, so that neither guidance nor a downstream classifier can use the camera to predict it.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .batch import ImageBatch, build_pixel_axis
from .contrast import apply_gaussian_blur, normalize_contrast
from .sharpness import measure_sharpness

# A low `measure_glare` of photographs without a reflection, and where one becomes visible.
NO_GLARE, VISIBLE_GLARE = -1.1, -0.2

_ANALYSIS_RESOLUTION, _GLARE_RESOLUTION = 128, 64
# In FOV radii.
_GLARE_RADIUS, _DISC_EXCLUSION_RADIUS = 0.35, 0.22
# In FOV radii. The optic disc lies near the horizontal midline in every standard field.
MAX_DISC_ELEVATION = 0.4
# In FOV radii. A dark rim resembles a vessel, and a disc is never centred on it.
MAX_DISC_RADIUS = 0.94


@dataclass(frozen=True)
class AcquisitionParameters:
    """One row for each image.

    Attributes:
        mean_colors: The mean RGB inside the FOV from 0 to 1, (count, 3).
        clarity: The log median fine contrast, which haze and blur lower, (count, 1).
        apertures: (count, 4).
        disc_positions: The optic disc's x and y in FOV radii from the centre, (count, 2).
        sharpness: The result of `measure_sharpness`, (count, 1), if it was recorded.
        glare: The result of `measure_glare`, (count, 1). Only real images have it.
    """

    mean_colors: Tensor
    clarity: Tensor
    apertures: Tensor
    disc_positions: Tensor
    sharpness: Tensor | None = None
    glare: Tensor | None = None

    def __len__(self) -> int:
        return len(self.mean_colors)

    def __getitem__(self, indices: Tensor | slice) -> "AcquisitionParameters":
        columns = self.to_tensors()
        return AcquisitionParameters(**{name: column[indices] for name, column in columns.items()})

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the recorded columns by attribute name."""
        return {name: column for name, column in vars(self).items() if column is not None}


def measure_acquisition(images: ImageBatch) -> AcquisitionParameters:
    """Measure the acquisition parameters of `images`. The result is on the CPU."""
    (normalized, mean_colors), fov_masks = normalize_contrast(images), images.get_fov_masks()
    disc_positions = locate_optic_discs(normalized, fov_masks)
    return AcquisitionParameters(
        mean_colors.cpu(),
        measure_clarity(normalized, fov_masks).cpu(),
        images.apertures,
        disc_positions.cpu(),
        measure_sharpness(normalized).cpu(),
        measure_glare(normalized, disc_positions).cpu(),
    )


def measure_glare(normalized: Tensor, disc_positions: Tensor) -> Tensor:
    """Return the log contrast (batch, 1) of the brightest central spot other than the optic disc.

    Lens reflections are white, so the blue channel separates them from yellow exudates.
    """
    blue = F.adaptive_avg_pool2d(normalized[:, 2:], _GLARE_RESOLUTION).contiguous()
    spots = apply_gaussian_blur(blue, 1 / 64) - apply_gaussian_blur(blue, 1 / 12)
    axis = build_pixel_axis(_GLARE_RESOLUTION, normalized.device)
    disc_x, disc_y = disc_positions.T[..., None, None, None]
    is_central = axis.hypot(axis[:, None]) < _GLARE_RADIUS
    is_off_disc = (axis - disc_x).hypot(axis[:, None] - disc_y) > _DISC_EXCLUSION_RADIUS
    return ((spots * (is_central & is_off_disc)).amax((2, 3)).clamp(min=0) + 0.05).log()


def measure_clarity(normalized: Tensor, fov_masks: Tensor) -> Tensor:
    """Return the log median fine contrast (batch, 1) of contrast-normalized images.

    Lesions raise the mean contrast, but cover too few pixels to change the median.
    """
    green = F.adaptive_avg_pool2d(normalized[:, 1:2], _ANALYSIS_RESOLUTION)
    is_inside = F.adaptive_avg_pool2d(fov_masks, _ANALYSIS_RESOLUTION) == 1
    contrast = (green - apply_gaussian_blur(green, 1 / 80)).abs().where(is_inside, torch.nan)
    return (contrast.flatten(1).nanmedian(1, keepdim=True).values + 1e-3).log()


def locate_discs_in_masks(vessel_masks: Tensor, fov_masks: Tensor) -> Tensor:
    """Return the positions (batch, 2) at which the thick vertical vessels of masks converge."""
    return locate_optic_discs(-vessel_masks.expand(-1, 3, -1, -1), fov_masks)


def locate_optic_discs(normalized: Tensor, fov_masks: Tensor) -> Tensor:
    """Return optic disc positions (batch, 2), in FOV radii, in contrast-normalized images.

    The disc is where brightness and thick vertical vessels coincide. Glare and exudates are only
    bright.
    """
    width = _ANALYSIS_RESOLUTION
    intensity = F.adaptive_avg_pool2d(normalized[:, :2].mean(1, keepdim=True), width)
    band_pass = apply_gaussian_blur(intensity, 1 / 40) - apply_gaussian_blur(intensity, 1 / 10)
    closing = -F.max_pool2d(-F.max_pool2d(intensity, (1, 5), 1, (0, 2)), (1, 5), 1, (0, 2))
    axis = build_pixel_axis(width, normalized.device)
    radii = axis.hypot(axis[:, None])
    interior = F.adaptive_avg_pool2d(fov_masks, width) * (radii < MAX_DISC_RADIUS)
    vertical_vessels = apply_gaussian_blur((closing - intensity) * interior, 1 / 25)
    scores = (band_pass.clamp(min=0) + 0.05) * vertical_vessels.clamp(min=0)
    search_region = interior * (axis.abs() < MAX_DISC_ELEVATION)[:, None]
    best_index = (scores * search_region).flatten(1).argmax(1)
    return torch.stack([axis[best_index % width], axis[best_index // width]], 1)
