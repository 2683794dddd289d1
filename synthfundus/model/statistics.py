"""Statistics of the training data that sampling needs."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ..runtime.device import to_device
from ..storage.tensor_io import TensorDict, add_key_prefix, select_by_prefix
from ..transforms.acquisition import AcquisitionParameters
from .acquisition_distribution import AcquisitionMixture, AcquisitionTable, fit_acquisition_mixture

STATISTICS_NAME = "prior"


@dataclass(frozen=True)
class TrainingStatistics:
    """The scale of the training latents, and the training images' acquisition parameters.

    Attributes:
        latent_mean: (channels, 1, 1).
        latent_std: (channels, 1, 1).
        acquisition: The distribution that generation samples from. Training stores a mixture.
        lesion_area_moments: See `fit_lesion_area_moments`. None for a model without lesions.
    """

    latent_mean: Tensor
    latent_std: Tensor
    acquisition: AcquisitionMixture | AcquisitionTable
    lesion_area_moments: Tensor | None = None

    def to_tensors(self) -> TensorDict:
        """Return the content of the statistics file."""
        tensors = {"latent_mean": self.latent_mean, "latent_std": self.latent_std}
        if self.lesion_area_moments is not None:
            tensors["lesion_area_moments"] = self.lesion_area_moments
        return tensors | add_key_prefix("acquisition", self.acquisition.to_tensors())

    @classmethod
    def from_tensors(cls, tensors: TensorDict) -> Self:
        """Invert `to_tensors`."""
        stored = select_by_prefix("acquisition", tensors)
        acquisition = (
            AcquisitionTable(AcquisitionParameters(**stored))
            if "mean_colors" in stored
            else AcquisitionMixture.from_tensors(stored)
        )
        moments = tensors.get("lesion_area_moments")
        return cls(tensors["latent_mean"], tensors["latent_std"], acquisition, moments)

    def without_rows(self) -> Self:
        """Return statistics that are safe to publish: a table is replaced by a fitted mixture."""
        if isinstance(self.acquisition, AcquisitionMixture):
            return self
        return replace(self, acquisition=fit_acquisition_mixture(self.acquisition.rows))

    def standardize(self, latents: Tensor) -> Tensor:
        """Scale a codec's latents to the denoiser's zero mean and unit variance."""
        mean, std = (to_device(x, latents.device) for x in (self.latent_mean, self.latent_std))
        return (latents - mean) / std

    def unstandardize(self, latents: Tensor) -> Tensor:
        """Invert `standardize`."""
        mean, std = (to_device(x, latents.device) for x in (self.latent_mean, self.latent_std))
        return latents * std + mean

    def compute_appearance(self, acquisition: AcquisitionParameters) -> Tensor:
        """Return the standardized mean colour and clarity (count, 4) that condition a denoiser."""
        mean, std = self.acquisition.appearance_moments
        return (torch.cat([acquisition.mean_colors, acquisition.clarity], 1) - mean) / std
