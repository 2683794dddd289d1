"""The distribution from which generation samples acquisition parameters.

A row of acquisition parameters identifies its photograph, even when rounded, so models store a
Gaussian mixture in which every component summarizes many photographs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..storage.tensor_io import TensorDict, add_key_prefix, select_by_prefix
from ..transforms.acquisition import MAX_DISC_ELEVATION, MAX_DISC_RADIUS, AcquisitionParameters

# An aperture is stored only if this many photographs have it, within the tolerance in FOV radii.
MIN_APERTURE_COUNT = 32
_APERTURE_TOLERANCE = 0.025
# A cluster is split only if each half keeps this many photographs for each fitted parameter.
_MIN_ROWS_PER_PARAMETER = 6
_MAX_SPLIT_DEPTH = 3
# Each covariance is shrunk towards the pooled one, with the weight of this many photographs.
_POOLED_COVARIANCE_WEIGHT = 8
# Variance floors, as standard deviations of clarity, red, green, blue and sharpness.
_MIN_CAMERA_STD = (0.05, 0.015, 0.015, 0.015, 0.04)
_MIN_DISC_STD = (0.02, 0.02)
# Samples stay within this many standard deviations, beyond which the denoiser has seen no data.
_MAX_Z_SCORE = 2.5
_MIN_RED_LEVEL = 0.1


class GaussianMixture(NamedTuple):
    """`weights` (k,), `means` (k, d), and the covariances' Cholesky `factors` (k, d, d)."""

    weights: Tensor
    means: Tensor
    factors: Tensor

    @classmethod
    def fit(cls, clusters: Sequence[Tensor], min_std: Sequence[float]) -> Self:
        """Fit one component to each of `clusters` (count, d), with a variance floor."""
        counts = torch.tensor([len(cluster) for cluster in clusters])
        means = torch.stack([cluster.mean(0) for cluster in clusters])
        scatters = torch.stack([len(rows) * rows.T.cov(correction=0) for rows in clusters])
        pooled = _POOLED_COVARIANCE_WEIGHT * scatters.sum(0) / counts.sum()
        covariances = (scatters + pooled) / (counts + _POOLED_COVARIANCE_WEIGHT)[:, None, None]
        floor = torch.tensor(min_std[: means.shape[1]]).square().diag()
        factors = torch.linalg.cholesky(covariances + floor)
        return cls(counts / counts.sum(), means.float(), factors.float())

    def sample(self, uniforms: Tensor, upper_fraction: float = 1.0) -> tuple[Tensor, Tensor]:
        """Map `uniforms` (count, 1 + d) to component indices (count,) and samples (count, d).

        `upper_fraction` truncates the mixture to that upper tail of its first dimension.
        """
        weights, means, factors = (tensor.double() for tensor in self)
        tail_masses = self._compute_tail_masses(upper_fraction)
        cumulative = (weights * tail_masses).cumsum(0)
        components = torch.searchsorted(cumulative, uniforms[:, 0] * cumulative[-1], right=True)
        quantiles = uniforms[:, 1:].clone()
        quantiles[:, 0] = 1 - quantiles[:, 0] * tail_masses[components]
        z_scores = torch.special.ndtri(quantiles).clamp(-_MAX_Z_SCORE, _MAX_Z_SCORE)
        samples = means[components] + (factors[components] * z_scores[:, None]).sum(2)
        return components, samples.float()

    def _compute_tail_masses(self, upper_fraction: float) -> Tensor:
        """Return each component's mass in the upper `upper_fraction` of the first dimension."""
        means, stds = self.means[:, 0].double(), self.factors[:, 0, 0].double()
        low, high = float((means - 8 * stds).min()), float((means + 8 * stds).max())
        thresholds = torch.linspace(low, high, 4096, dtype=torch.float64)
        masses = torch.special.ndtr((means - thresholds[:, None]) / stds)
        fractions = (masses * self.weights).sum(1) / self.weights.sum()
        return masses[(fractions - upper_fraction).abs().argmin()]


@dataclass(frozen=True)
class AcquisitionMixture:
    """A fitted distribution of acquisition parameters. `fit_acquisition_mixture` builds one.

    Attributes:
        camera: The mixture over clarity, mean colour and, if it was recorded, sharpness.
        apertures: The aperture of each component of `camera`, (k, 4).
        discs: The independent mixture over the optic disc's |x| and y.
        appearance_moments: The mean and standard deviation (2, 4) of mean colour and clarity.
    """

    camera: GaussianMixture
    apertures: Tensor
    discs: GaussianMixture
    appearance_moments: Tensor

    def sample(self, seeds: Sequence[int], clearest_fraction: float = 1.0) -> AcquisitionParameters:
        """Sample one row for each seed, independently of the grade.

        Args:
            seeds: Each row depends only on its seed.
            clearest_fraction: Restricts the distribution to this upper fraction by clarity.
        """
        widths = [1 + self.camera.means.shape[1], 1 + self.discs.means.shape[1], 1]
        uniforms = np.stack([np.random.default_rng(seed).random(sum(widths)) for seed in seeds])
        camera_uniforms, disc_uniforms, side_uniforms = torch.from_numpy(uniforms).split(widths, 1)
        components, camera = self.camera.sample(camera_uniforms, clearest_fraction)
        clarity, mean_colors, sharpness = camera.tensor_split([1, 4], 1)
        mean_colors = mean_colors.clamp(torch.tensor([_MIN_RED_LEVEL, 0, 0]), torch.ones(3))
        limits = torch.tensor([MAX_DISC_RADIUS, MAX_DISC_ELEVATION])
        disc_positions = self.discs.sample(disc_uniforms)[1].clamp(-limits, limits)
        disc_positions[:, :1] *= torch.where(side_uniforms < 0.5, -1, 1)
        return AcquisitionParameters(
            mean_colors,
            clarity,
            self.apertures[components],
            disc_positions,
            sharpness if sharpness.shape[1] else None,
        )

    def to_tensors(self) -> TensorDict:
        """Return the parameters by name."""
        return {
            **add_key_prefix("camera", self.camera._asdict()),
            **add_key_prefix("discs", self.discs._asdict()),
            "apertures": self.apertures,
            "appearance_moments": self.appearance_moments,
        }

    @classmethod
    def from_tensors(cls, tensors: TensorDict) -> Self:
        """Invert `to_tensors`."""
        camera, discs = (
            GaussianMixture(**select_by_prefix(name, tensors)) for name in ("camera", "discs")
        )
        return cls(camera, tensors["apertures"], discs, tensors["appearance_moments"])


@dataclass(frozen=True)
class AcquisitionTable:
    """The empirical distribution of `rows`, with the interface of `AcquisitionMixture`.

    It reveals which photographs trained the model, so an export replaces it with a mixture.
    """

    rows: AcquisitionParameters

    @cached_property
    def appearance_moments(self) -> Tensor:
        """The mean and standard deviation (2, 4) of mean colour and clarity."""
        appearance = torch.cat([self.rows.mean_colors, self.rows.clarity], 1)
        return torch.stack([appearance.mean(0), appearance.std(0) + 1e-3])

    def sample(self, seeds: Sequence[int], clearest_fraction: float = 1.0) -> AcquisitionParameters:
        """Sample a row for each seed, with the disc position of a second row."""
        clarity = self.rows.clarity[:, 0]
        candidates = self.rows[clarity >= clarity.quantile(1 - clearest_fraction)]
        limits = len(candidates), len(self.rows), 2
        indices = np.stack([np.random.default_rng(seed).integers(limits) for seed in seeds])
        camera_indices, disc_indices, mirrored = torch.from_numpy(indices).T
        disc_positions = self.rows.disc_positions[disc_indices]
        disc_positions[:, 0] *= 1 - 2 * mirrored
        return replace(candidates[camera_indices], disc_positions=disc_positions)

    def to_tensors(self) -> TensorDict:
        """Return the columns by name."""
        return self.rows.to_tensors()


def fit_acquisition_mixture(rows: AcquisitionParameters) -> AcquisitionMixture:
    """Fit the distribution of the training photographs' acquisition parameters, deterministically.

    Args:
        rows: One row for each photograph, from `measure_acquisition`. At least two.
    """
    sharpness = [] if rows.sharpness is None else [rows.sharpness]
    camera = torch.cat([rows.clarity, rows.mean_colors, *sharpness], 1).double()
    common_apertures = _find_common_apertures(rows.apertures.double())
    aperture_indices = torch.cdist(rows.apertures.double(), common_apertures).argmin(1)
    clusters, apertures = [], []
    for index, aperture in enumerate(common_apertures):
        group = _split_cluster(camera[aperture_indices == index], camera.std(0) + 1e-6)
        clusters += group
        apertures += [aperture] * len(group)
    discs = rows.disc_positions.double().clone()
    discs[:, 0].abs_()  # Sampling mirrors half of the positions.
    return AcquisitionMixture(
        GaussianMixture.fit(clusters, _MIN_CAMERA_STD),
        torch.stack(apertures),
        GaussianMixture.fit(_split_cluster(discs, torch.ones(2)), _MIN_DISC_STD),
        AcquisitionTable(rows).appearance_moments,
    )


def _find_common_apertures(apertures: Tensor) -> Tensor:
    """Return apertures (k, 4) that are each the nearest to `MIN_APERTURE_COUNT` photographs.

    If there is none, the result is the median aperture.
    """
    candidates, counts = apertures.round(decimals=2).unique(dim=0, return_counts=True)
    selected: list[Tensor] = []
    for candidate in candidates[counts.argsort(descending=True, stable=True)]:
        # At over twice the tolerance, no selected aperture takes another's photographs.
        if any((candidate - other).norm() <= 2 * _APERTURE_TOLERANCE for other in selected):
            continue
        if ((apertures - candidate).norm(dim=1) <= _APERTURE_TOLERANCE).sum() >= MIN_APERTURE_COUNT:
            selected.append(candidate)
    return torch.stack(selected or [apertures.median(0).values.round(decimals=2)])


def _split_cluster(rows: Tensor, scales: Tensor, depth: int = _MAX_SPLIT_DEPTH) -> list[Tensor]:
    """Split `rows` (count, d) recursively, at Otsu's threshold along the principal axis."""
    count, width = rows.shape
    min_count = _MIN_ROWS_PER_PARAMETER * width * (width + 3) // 2
    if depth == 0 or count < 2 * min_count:
        return [rows]
    centered = (rows - rows.mean(0)) / scales
    principal_axis = torch.linalg.eigh(centered.T @ centered).eigenvectors[:, -1]
    projections, order = (centered @ principal_axis).sort(stable=True)
    sizes = torch.arange(min_count, count - min_count + 1)
    separations = projections.cumsum(0)[sizes - 1].square() / (sizes * (count - sizes))
    halves = rows[order].tensor_split([int(sizes[separations.argmax()])])
    return [cluster for half in halves for cluster in _split_cluster(half, scales, depth - 1)]
