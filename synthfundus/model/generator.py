"""Image generation from severities and seeds, before filtering."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..config.components import DenoiserConfig
from ..config.recipe import Recipe
from ..diffusion.guidance import Predictor, build_guided_predictor
from ..diffusion.noise import sample_seeded_noise
from ..diffusion.sampling import SamplingConfig, sample_latents
from ..networks.conditioning import Condition, Denoiser
from ..networks.student import Student
from ..runtime.cuda_graphs import GraphedFunction
from ..runtime.device import DeviceContext, split_for_cache, to_device
from ..runtime.profiling import time_section
from ..transforms.acquisition import NO_GLARE, AcquisitionParameters
from ..transforms.batch import LESION_CHANNEL_COUNT, ImageBatch, build_fov_masks
from ..transforms.normalization import (
    NORMALIZATIONS,
    Normalization,
    append_mask_channels,
    extract_masks,
)
from ..transforms.sharpness import adjust_sharpness
from .checkpoint import Checkpoint
from .codecs import Codec, ConcatenatedCodec
from .components import load_codec, load_denoiser, load_student
from .lesion_areas import emphasize_lesion_areas, sample_lesion_areas
from .statistics import TrainingStatistics

Eye = Literal["left", "right"]

# In FOV radii. A disc nearer the centre, as in a disc-centred photograph, shows no laterality.
_MIN_DISC_OFFSET, _TYPICAL_DISC_OFFSET = 0.35, 0.55


class SampleRequest(NamedTuple):
    """Everything that determines one image of a model."""

    severity: float
    noise_seed: int
    acquisition_seed: int
    eye: Eye | None = None


def build_context(acquisition: AcquisitionParameters, lesion_areas: Tensor | None) -> Tensor:
    """Return `Condition.context` (batch, 3). Sampled acquisition parameters have no glare."""
    context = torch.zeros(len(acquisition), 1 + LESION_CHANNEL_COUNT)
    context[:, :1] = NO_GLARE if acquisition.glare is None else acquisition.glare
    context[:, 1:] = 0 if lesion_areas is None else lesion_areas
    return context


@dataclass(frozen=True)
class ImageGenerator:
    """Samples acquisition parameters and latents, and decodes them.

    Attributes:
        mask_denoiser: In a cascade, generates the mask latents that condition `denoiser`.
        student: If present, replaces the guided multi-step sampler.
        clearest_fraction: Acquisition parameters come from this upper fraction by clarity.
        match_sharpness: Whether each image is adjusted towards its sampled sharpness.
        codec_count: How many of the recipe's codecs decode, so that unused masks cost nothing.
            By default all.
    """

    recipe: Recipe
    codec: Codec
    denoiser: Denoiser
    statistics: TrainingStatistics
    device_context: DeviceContext
    mask_denoiser: Denoiser | None = None
    student: Student | None = None
    clearest_fraction: float = 1.0
    match_sharpness: bool = False
    codec_count: int | None = None

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        """Load the generator that training and conditioning measurements use."""
        recipe = checkpoint.recipe
        has_student = recipe.student_step_count and checkpoint.has_tensors("student")
        return cls(
            recipe,
            load_codec(checkpoint),
            load_denoiser(checkpoint),
            checkpoint.load_training_statistics(),
            checkpoint.device_context,
            load_denoiser(checkpoint, "mask_denoiser") if recipe.is_cascade else None,
            load_student(checkpoint) if has_student else None,
        )

    @classmethod
    def for_synthetic_set(cls, checkpoint: Checkpoint, pairs: bool = False) -> Self:
        """Load the generator that `generate` uses, which also emphasizes lesions.

        Haze hides vessels, so `pairs.clearest` applies wherever the filters require vessels.
        """
        recipe, generator = checkpoint.recipe, cls.from_checkpoint(checkpoint)
        pairs_config = recipe.pairs if pairs or recipe.filters.requires_vessels else None
        statistics = generator.statistics
        if (moments := statistics.lesion_area_moments) is not None:
            statistics = replace(statistics, lesion_area_moments=emphasize_lesion_areas(moments))
        return replace(
            generator,
            statistics=statistics,
            clearest_fraction=pairs_config.clearest if pairs_config else recipe.clearest,
            match_sharpness=recipe.match_sharpness and checkpoint.normalization.removes_acquisition,
        )

    @property
    def normalization(self) -> Normalization:
        """The representation that the codec decodes to."""
        return NORMALIZATIONS[self.recipe.form]

    @torch.no_grad()
    def __call__(
        self, requests: Sequence[SampleRequest], structures: Tensor | None = None
    ) -> ImageBatch:
        """Generate one image, with any masks that the model has, for each request.

        Args:
            requests: The severities and seeds.
            structures: Structure embeddings (batch, width) to guide towards. Images that derive
                from the embeddings of real eyes must not be published.

        Raises:
            UserError: If a one-hot model is given a fractional severity.
        """
        with time_section("denoiser"):
            acquisition, fov_masks = self.sample_acquisition(requests)
            latents = self._sample_latents(requests, acquisition, fov_masks, structures)
        return self.render(acquisition, fov_masks, *latents)

    def render(
        self,
        acquisition: AcquisitionParameters,
        fov_masks: Tensor,
        latents: Tensor,
        vessel_latents: Tensor | None = None,
    ) -> ImageBatch:
        """Decode standardized latents to images that have the `acquisition` parameters."""
        with time_section("decoder"):
            channels = self.decode_latents(latents, vessel_latents)
            normalized, device = channels[:, :3], channels.device
            if self.match_sharpness and acquisition.sharpness is not None:
                normalized = adjust_sharpness(normalized, to_device(acquisition.sharpness, device))
            mean_colors = to_device(acquisition.mean_colors, device)
            pixels = self.normalization.denormalize(normalized, mean_colors, fov_masks)
            masks = extract_masks(channels[:, 3:], fov_masks)
            names = self.recipe.codec_component_names[: self.codec_count]
            vessel_masks = masks[:, :1] if "mask_autoencoder" in names else None
            lesion_masks = (
                masks[:, -LESION_CHANNEL_COUNT:] if "lesion_autoencoder" in names else None
            )
            return ImageBatch(pixels, acquisition.apertures, vessel_masks, lesion_masks)

    def sample_acquisition(
        self, requests: Sequence[SampleRequest]
    ) -> tuple[AcquisitionParameters, Tensor]:
        """Return the requests' acquisition parameters and FOV masks (batch, 1, size, size)."""
        seeds = [request.acquisition_seed for request in requests]
        acquisition = self.statistics.acquisition.sample(seeds, self.clearest_fraction)
        if any(request.eye for request in requests):
            x, y = acquisition.disc_positions.T
            x = x.new_tensor([*map(_move_disc_to_side, x.tolist(), (r.eye for r in requests))])
            acquisition = replace(acquisition, disc_positions=torch.stack([x, y], 1))
        if not self.normalization.removes_acquisition:
            acquisition = replace(acquisition, apertures=torch.ones_like(acquisition.apertures))
        device = self.device_context.device
        return acquisition, build_fov_masks(acquisition.apertures, self.recipe.size, device)

    def _sample_latents(
        self,
        requests: Sequence[SampleRequest],
        acquisition: AcquisitionParameters,
        fov_masks: Tensor,
        structures: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        recipe, config = self.recipe, self.recipe.sampling
        condition = self.sample_condition(requests, acquisition, fov_masks)
        seeds = [request.noise_seed for request in requests]
        noise, vessel_noise = self.split_latents(self.sample_noise(seeds))
        if structures is not None:
            config = config.model_copy(update={"guidance": recipe.editing.guidance})
        elif self.student is not None:
            with self.device_context.autocast():
                return self._sample_student(noise, *condition), None
        vessel_latents = None
        if self.mask_denoiser is not None and vessel_noise is not None:
            predict = self.bind_condition(self.mask_denoiser, condition)
            objective = recipe.get_component("mask_denoiser", DenoiserConfig).build_objective()
            vessel_latents = sample_latents(predict, objective, config, vessel_noise)
        predict = self.build_predictor(condition, config, structures, vessel_latents)
        return self.solve_latents(predict, noise), vessel_latents

    def solve_latents(self, predict: Predictor, noise: Tensor) -> Tensor:
        """Run the recipe's multi-step solver from `noise`."""
        objective = self.recipe.denoiser.build_objective()
        return sample_latents(predict, objective, self.recipe.sampling, noise)

    @cached_property
    def _sample_student(self) -> GraphedFunction:
        student = self.student
        assert student is not None
        return GraphedFunction(lambda noise, *fields: student(noise, Condition(*fields))[:, -1])

    def build_predictor(
        self,
        condition: Condition,
        config: SamplingConfig,
        structures: Tensor | None = None,
        vessel_latents: Tensor | None = None,
    ) -> Predictor:
        """Return the denoiser, guided towards the grade and separately towards `structures`."""
        recipe = self.recipe
        condition = condition._replace(vessel_latents=vessel_latents)
        if not recipe.is_graded:
            return self.bind_condition(self.denoiser, condition)
        null_condition = condition._replace(grade_mask=torch.zeros_like(condition.grade_mask))
        terms = [(self.bind_condition(self.denoiser, condition), config.guidance)]
        if structures is not None:
            structure_condition = null_condition._replace(structure=structures)
            predict = self.bind_condition(self.denoiser, structure_condition)
            terms.append((predict, recipe.editing.structure_guidance))
        # High grades hide vessels, so guiding the mask channels towards them would erase the mask.
        has_masks = len(recipe.codec_component_names) > 1
        guided_channels = recipe.get_latent_channel_count("autoencoder") if has_masks else None
        unconditional = self.bind_condition(self.denoiser, null_condition)
        return build_guided_predictor(
            unconditional, terms, config.guidance_interval, guided_channels
        )

    def sample_condition(
        self,
        requests: Sequence[SampleRequest],
        acquisition: AcquisitionParameters,
        fov_masks: Tensor,
    ) -> Condition:
        """Return the denoiser's condition for `requests`, with lesion areas from their seeds."""
        severities = [request.severity for request in requests]
        seeds = [request.noise_seed for request in requests]
        return self.build_condition(severities, acquisition, fov_masks, seeds)

    def build_condition(
        self,
        severities: Sequence[float],
        acquisition: AcquisitionParameters,
        fov_masks: Tensor,
        seeds: Sequence[int] | None = None,
    ) -> Condition:
        """Return the denoiser's condition, on the device. Without `seeds`, areas are means."""
        if self.recipe.is_graded:
            self.recipe.check_severities(severities)
        device = self.device_context.device
        moments = self.statistics.lesion_area_moments
        lesion_areas = None if moments is None else sample_lesion_areas(moments, severities, seeds)
        severity = to_device(torch.tensor(severities, dtype=torch.float32), device)
        return Condition(
            severity,
            torch.full_like(severity, self.recipe.is_graded),
            to_device(self.statistics.compute_appearance(acquisition), device),
            to_device(acquisition.disc_positions, device),
            F.avg_pool2d(fov_masks, self.recipe.latent_factor),
            context=to_device(build_context(acquisition, lesion_areas), device),
        )

    def bind_condition(self, denoiser: Denoiser, condition: Condition) -> Predictor:
        """Return `denoiser` with self-guidance, but without classifier-free guidance."""
        self_guidance = self.recipe.sampling.self_guidance

        def predict(noisy: Tensor, time: float) -> Tensor:
            times = torch.full_like(condition.severity, time)
            with self.device_context.autocast():
                return denoiser.predict_self_guided(noisy, times, condition, self_guidance)

        return predict

    def sample_noise(self, seeds: Sequence[int]) -> Tensor:
        """Return the initial noise of all latent channels for each seed, on the device."""
        latent_size = self.recipe.size // self.recipe.latent_factor
        shape = len(self.statistics.latent_mean), latent_size, latent_size
        if self.recipe.device_noise:
            return sample_seeded_noise(seeds, shape, self.device_context.device)
        rows = [np.random.default_rng(seed).standard_normal(shape, np.float32) for seed in seeds]
        return to_device(torch.from_numpy(np.stack(rows)), self.device_context.device)

    def split_latents(self, latents: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the channels that `denoiser` generates and, in a cascade, the mask's."""
        channel_count = self.recipe.get_latent_channel_count("denoiser")
        denoised, vessel_latents = latents.tensor_split([channel_count], 1)
        return denoised, vessel_latents if self.recipe.is_cascade else None

    def decode_latents(self, latents: Tensor, vessel_latents: Tensor | None = None) -> Tensor:
        """Decode standardized latents to normalized channels (batch, channels, size, size)."""
        latents = latents if vessel_latents is None else torch.cat([latents, vessel_latents], 1)
        decode = self.codec.decode
        if isinstance(self.codec, ConcatenatedCodec):
            decode = partial(self.codec.decode, codec_count=self.codec_count)
        with self.device_context.autocast():
            return torch.cat(
                [*map(decode, split_for_cache(self.statistics.unstandardize(latents)))]
            )

    def encode_images(self, images: ImageBatch) -> Tensor:
        """Return the standardized latents of `images`, which have every mask of the model."""
        channels = append_mask_channels(self.normalization.normalize(images)[0], images)
        with self.device_context.autocast():
            return self.statistics.standardize(self.codec.encode(channels))


def _move_disc_to_side(x: float, eye: Eye | None) -> float:
    """Return a macula-centred disc position. A left eye has its disc on the image's left."""
    if eye is None:
        return x
    offset = abs(x) if abs(x) >= _MIN_DISC_OFFSET else _TYPICAL_DISC_OFFSET + x / 2
    return -offset if eye == "left" else offset
