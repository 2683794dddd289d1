"""The lesion area that conditions a denoiser, and its distribution in each grade."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

# The encoded area of an image without lesions.
EMPTY_AREA = -1.0
# Areas are counted in pixels of an image of this width, whatever the masks' resolution.
_REFERENCE_RESOLUTION = 256
# Grade 0 has no lesions, so its areas have no spread.
_MIN_STD = 0.05
# Far outside the training range, a guided denoiser can overflow.
_MAX_Z_SCORE = 2.5
# In standard deviations. A segmenter misses lesions, so a grade's lower tail would look healthy.
# Red lesions get the larger shift, because they are fainter than bright ones.
_EMPHASIS_SHIFTS, _EMPHASIS_SPREAD = (0.5, 0.4), 0.5
# Grade 0 is extrapolated below `EMPTY_AREA`, which suppresses specks that resemble lesions.
_HEALTHY_SHIFT = -0.4


def measure_lesion_areas(lesion_masks: Tensor) -> Tensor:
    """Return the log areas (batch, 2) of masks (batch, 2, size, size), from -1 to about 3."""
    return (lesion_masks.mean((2, 3)) * _REFERENCE_RESOLUTION**2).log1p() / 2 + EMPTY_AREA


def to_pixel_counts(areas: Tensor) -> Tensor:
    """Invert the logarithm of `measure_lesion_areas`, to pixels at the reference resolution."""
    return (2 * (areas - EMPTY_AREA)).expm1().clamp(min=0)


def select_likeliest_grades(areas: Tensor, moments: Tensor) -> Tensor:
    """Return the grade (batch,) under whose `moments` each of `areas` (batch, 2) is likeliest."""
    mean, std = moments.unbind(1)
    distribution = torch.distributions.Normal(mean, std.clamp(min=_MIN_STD))
    return distribution.log_prob(areas[:, None]).sum(2).argmax(1)


def fit_lesion_area_moments(areas: Tensor, grades: Tensor, grade_count: int) -> Tensor:
    """Return each grade's mean and standard deviation of `areas` (n, 2), (grade_count, 2, 2).

    A grade without examples gets the moments of all of them.
    """
    groups = (areas[grades == grade] for grade in range(grade_count))
    moments = (torch.std_mean(x if len(x) else areas, 0, correction=0) for x in groups)
    return torch.stack([torch.stack([mean, std]) for std, mean in moments])


def emphasize_lesion_areas(moments: Tensor) -> Tensor:
    """Return `moments` with larger and less varied areas, which separate the grades better."""
    mean, std = moments.unbind(1)
    mean = mean + std.new_tensor(_EMPHASIS_SHIFTS) * std
    mean[0] += _HEALTHY_SHIFT
    return torch.stack([mean, _EMPHASIS_SPREAD * std], 1)


def sample_lesion_areas(
    moments: Tensor, severities: Sequence[float], seeds: Sequence[int] | None
) -> Tensor:
    """Sample areas (batch, 2), interpolating the `moments` of the grades around each severity.

    Without `seeds`, the result is each severity's mean.
    """
    positions = torch.tensor(severities, dtype=torch.float32)
    lower = positions.floor().clamp(max=len(moments) - 2).long()
    weights = (positions - lower)[:, None, None]
    mean, std = torch.lerp(moments[lower], moments[lower + 1], weights).unbind(1)
    if seeds is None:
        return mean
    # The second entropy word separates this stream from others of the same seed.
    generators = (np.random.default_rng([seed, 1]) for seed in seeds)
    normal = torch.from_numpy(np.stack([rng.standard_normal(3, np.float32) for rng in generators]))
    # Red and bright lesions share half of their variance.
    z_scores = ((normal[:, :2] + normal[:, 2:]) / 2**0.5).clamp(-_MAX_Z_SCORE, _MAX_Z_SCORE)
    return (mean + std * z_scores).clamp(min=mean.clamp(max=EMPTY_AREA))
