"""Trains a diffusion model conditioned on grade, acquisition, structure and masks."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...config.components import DenoiserConfig
from ...datasets.fundus_dataset import FundusDataset, sample_balanced_indices
from ...model.acquisition_distribution import fit_acquisition_mixture
from ...model.components import load_codec, load_structure_encoder
from ...model.generator import ImageGenerator, SampleRequest, build_context
from ...model.lesion_areas import fit_lesion_area_moments, measure_lesion_areas
from ...model.statistics import STATISTICS_NAME, TrainingStatistics
from ...model.structure import encode_structure
from ...networks.conditioning import Condition, Denoiser
from ...runtime import distributed
from ...runtime.device import to_device
from ...runtime.grades import UNGRADED
from ...runtime.logging import log_info
from ...runtime.profiling import time_section
from ...storage.contact_sheets import render_contact_sheet
from ...storage.tensor_io import (
    TensorDict,
    concatenate_batches,
    load_or_compute_tensors,
    save_tensors,
)
from ...training.task import ValidationResults
from ...transforms.acquisition import VISIBLE_GLARE, AcquisitionParameters, measure_acquisition
from ...transforms.normalization import Normalization
from ..context import (
    DATASET_PASS_SECTION,
    MAX_REFERENCE_IMAGES,
    MAX_VALIDATION_IMAGES,
    SamplingRounds,
    TrainingContext,
)
from ..inpainting import sample_known_masks
from ..latents import ViewEncoder, ViewSampler, build_cached_sampler
from ..spec import ComponentSpec, FineTuningSchedule, TrainingSetup

# Standardized latents (batch, channels, side, side) and their conditioning.
type ConditionedLatents = tuple[Tensor, Condition]

# Exact acquisition parameters identify one photograph, which would encourage memorizing it.
_APPEARANCE_JITTER, _DISC_JITTER, _CONTEXT_JITTER = 0.25, 0.015, 0.12
_SHALLOW_HEAD_WEIGHT = 0.1
# Samples are conditioned on the absence of glare, so the photographs that have it are rarely
# shown to the student's discriminators.
_GLARE_SAMPLING_WEIGHT = 0.02
_SHEET_COLUMN_COUNT, _MAX_SHEET_STEPS = 3, 100
_VIEW_ROUNDS = SamplingRounds(
    "denoiser.cached_views",
    lambda recipe: recipe.denoiser.cached_views,
    allowed_counts=range(1, 33),
    time_fraction=0.08,
    cache_name="view",
    covers_dataset=True,
)


@dataclass(frozen=True)
class LatentDataset:
    """Photographs in latent space.

    Attributes:
        grades: The grades, or `UNGRADED`, (n,).
        appearance: Standardized color and clarity, (n, 4).
        context: `Condition.context`, (n, 3).
        sample_views: Samples augmented views.
        structures: The structure encoder's embeddings (n, width), if the denoiser takes them.
        sample_upright_views: Samples only views oriented like generated images.
    """

    grades: Tensor
    appearance: Tensor
    context: Tensor
    sample_views: ViewSampler
    structures: Tensor | None = None
    sample_upright_views: ViewSampler | None = None


class DenoiserTask:
    """The diffusion loss, with condition dropout for classifier-free guidance."""

    def __init__(
        self,
        generator: ImageGenerator,
        train: LatentDataset,
        held_out: LatentDataset,
        name: str = "denoiser",
    ) -> None:
        self.generator, self.train, self.held_out = generator, train, held_out
        self.config = generator.recipe.get_component(name, DenoiserConfig)
        self.name, self.device = name, generator.device_context.device

    @property
    def denoiser(self) -> Denoiser:
        """The network of `generator` that this task trains."""
        generator = self.generator
        denoiser = generator.denoiser if self.name == "denoiser" else generator.mask_denoiser
        assert denoiser is not None
        return denoiser

    def sample_batch(self, batch_size: int) -> ConditionedLatents:
        """Return augmented examples, with conditions jittered and randomly dropped."""
        indices = sample_balanced_indices(self.train.grades, batch_size, self.config.balance)
        latents, condition = self._load_examples(self.train, indices)
        grade_mask, appearance = condition.grade_mask, condition.appearance
        disc_position = condition.disc_position
        condition = condition._replace(
            grade_mask=grade_mask * (torch.rand_like(grade_mask) >= self.config.grade_dropout),
            appearance=appearance + _APPEARANCE_JITTER * torch.randn_like(appearance),
            disc_position=disc_position + _DISC_JITTER * torch.randn_like(disc_position),
        )
        if self.denoiser.inputs.use_context and (context := condition.context) is not None:
            condition = condition._replace(
                context=context + _CONTEXT_JITTER * torch.randn_like(context)
            )
        if condition.structure is not None:
            dropout = self.generator.recipe.denoiser.structure_dropout
            is_kept = torch.rand_like(grade_mask) >= dropout
            condition = condition._replace(structure=condition.structure * is_kept[:, None])
        if self.generator.recipe.can_inpaint:
            known_mask = sample_known_masks(self.generator.recipe, latents)
            condition = condition._replace(known_latents=latents, known_mask=known_mask)
        return latents, condition

    def sample_upright_batch(self, batch_size: int) -> ConditionedLatents:
        """Return upright, grade-balanced examples: the distribution that sampling should match."""
        sample_views = self.train.sample_upright_views or self.train.sample_views
        weights = None
        if self.denoiser.inputs.use_context:
            weights = torch.where(
                self.train.context[:, 0] > VISIBLE_GLARE, _GLARE_SAMPLING_WEIGHT, 1
            )
        indices = sample_balanced_indices(self.train.grades, batch_size, weights=weights)
        return self._load_examples(replace(self.train, sample_views=sample_views), indices)

    def compute_loss(self, network: nn.Module, batch: ConditionedLatents) -> Tensor:
        """Return the objective's regression loss at random times, plus any margin penalty."""
        latents, condition = batch
        objective, margins = self.config.build_objective(), self.denoiser.margins
        times = to_device(objective.sample_times(len(latents)), self.device)
        noisy, target = objective.add_noise(latents, torch.randn_like(latents), times)
        # Validation omits the shallow head, so that its loss is comparable across recipes.
        use_shallow_head = self.config.has_shallow_head and network.training
        options = {"include_shallow": True} if use_shallow_head else {}
        residuals = network(noisy, times, condition, **options) - target
        errors = residuals.square() + self.config.l1_weight * residuals.abs()
        if use_shallow_head:
            errors = errors[0] + _SHALLOW_HEAD_WEIGHT * errors[1]
        if condition.known_mask is not None:
            errors = errors * (1 - condition.known_mask)
        loss = compute_fov_weighted_mean(errors, condition, self.generator.normalization)
        if margins is None:
            return loss
        return loss + self.config.margin_penalty * margins.compute_margin_penalty()

    def validate(self, network: nn.Module) -> ValidationResults:
        """Return the held-out loss and a sheet of samples."""
        count = len(self.held_out.grades)
        index_batches = torch.arange(count).split(self.config.schedule.batch_size)
        batches = [self._load_examples(self.held_out, indices) for indices in index_batches]
        with self.generator.device_context.autocast():
            total = sum(float(self.compute_loss(network, x)) * len(x[0]) for x in batches)
        sheet = render_sample_sheet(self.generator, self.name, network)
        return {"held_out_loss": total / count, "samples": sheet}

    def _load_examples(self, dataset: LatentDataset, indices: Tensor) -> ConditionedLatents:
        upload = partial(to_device, device=self.device)
        view = {name: upload(x).float() for name, x in dataset.sample_views(indices).items()}
        grades = dataset.grades[indices]
        condition = Condition(
            severity=upload(grades.clamp(min=0).float()),
            grade_mask=upload((grades != UNGRADED).float()),
            appearance=upload(dataset.appearance[indices]),
            disc_position=view["disc_positions"],
            fov_mask=view["fov_masks"],
            transform=view.get("transforms"),
            context=upload(dataset.context[indices]),
        )
        standardized = self.generator.statistics.standardize(view["latents"])
        latents, vessel_latents = self.generator.split_latents(standardized)
        if self.name != "denoiser" and vessel_latents is not None:
            return vessel_latents, condition
        if dataset.structures is not None:
            condition = condition._replace(structure=upload(dataset.structures[indices]))
        return latents, condition._replace(vessel_latents=vessel_latents)


def compute_fov_weighted_mean(
    errors: Tensor, condition: Condition, normalization: Normalization
) -> Tensor:
    """Average `errors` (batch, channels, side, side), down-weighting cells that decoding masks."""
    is_masked = normalization.removes_acquisition
    weights = 0.1 + 0.9 * condition.fov_mask if is_masked else errors.new_ones(1)
    return (errors * weights).mean() / weights.mean()


def render_sample_sheet(generator: ImageGenerator, name: str, network: Any) -> np.ndarray:
    """Return a contact sheet of each grade, with `network` as the generator's component `name`."""
    step_count = min(generator.recipe.sampling.steps, _MAX_SHEET_STEPS)
    recipe = generator.recipe.with_overrides({"sampling.steps": step_count})
    generator, rows = replace(generator, recipe=recipe, **{name: network}), {}
    for grade in recipe.classes.grades if recipe.is_graded else [0]:
        images = generator([SampleRequest(grade, n, n) for n in range(_SHEET_COLUMN_COUNT)])
        tiles = [] if name == "mask_denoiser" else list(images.pixels.cpu().numpy())
        if images.vessel_masks is not None:
            tiles += list((255 * images.vessel_masks[:, 0]).byte().cpu().numpy())
        rows[recipe.classes[grade] if recipe.is_graded else "no grade"] = tiles
    return np.asarray(render_contact_sheet(rows))


def _measure_acquisition(context: TrainingContext, dataset: FundusDataset) -> TensorDict:
    batches = dataset.iter_batches(context.recipe.batch_size, context.device_context.device)
    return concatenate_batches([measure_acquisition(images).to_tensors() for images in batches])


def _measure_lesion_areas(context: TrainingContext, dataset: FundusDataset) -> Tensor | None:
    if dataset.packed_lesion_masks is None:
        return None
    batches = dataset.iter_batches(context.recipe.batch_size, context.device_context.device)
    return torch.cat([measure_lesion_areas(images.list_masks()[-1]) for images in batches]).cpu()


def _load_structures(context: TrainingContext, split: str, dataset: FundusDataset) -> Tensor | None:
    if not context.recipe.denoiser.structure:
        return None
    checkpoint, encoder = context.checkpoint, load_structure_encoder(context.checkpoint)

    def encode_dataset() -> TensorDict:
        batches = dataset.iter_batches(context.recipe.batch_size, context.device_context.device)
        return concatenate_batches(
            [{"structures": encode_structure(checkpoint, images, encoder)} for images in batches]
        )

    with time_section(DATASET_PASS_SECTION):
        cache_path = context.get_cache_path(f"{split}_structures")
        return load_or_compute_tensors(cache_path, encode_dataset)["structures"]


def _save_statistics(
    context: TrainingContext,
    latents: Tensor,
    acquisition: AcquisitionParameters,
    lesion_areas: Tensor | None,
) -> TrainingStatistics:
    std, mean = torch.std_mean(latents[:MAX_REFERENCE_IMAGES].float(), (0, 2, 3))
    if context.recipe.autoencoder is None:  # Pixels keep their range, to which sampling clips.
        std, mean = torch.ones_like(std), torch.zeros_like(mean)
    mixture = fit_acquisition_mixture(acquisition)
    statistics = TrainingStatistics(mean[:, None, None], std[:, None, None] + 1e-6, mixture)
    if lesion_areas is not None:
        grades, grade_count = context.splits.train.grades, len(context.recipe.classes)
        moments = fit_lesion_area_moments(lesion_areas, grades, grade_count)
        statistics = replace(statistics, lesion_area_moments=moments)
    if context.base_checkpoint:  # The base denoiser expects its own latent standardization.
        base_statistics = context.base_checkpoint.load_training_statistics()
        statistics = replace(base_statistics, acquisition=mixture)
    path = context.checkpoint.get_tensor_path(STATISTICS_NAME)
    distributed.run_on_main_process(partial(save_tensors, path, statistics.to_tensors()))
    return statistics


def _build_setup(context: TrainingContext, name: str, deadline: float) -> TrainingSetup:
    log_info("Encoding the photographs")
    checkpoint, device_context = context.checkpoint, context.device_context
    codec, (train, held_out) = load_codec(checkpoint), context.load_labelled_splits()
    size = context.recipe.size
    supersample = context.recipe.denoiser.supersample and context.dataset.resolution >= 2 * size
    with time_section(DATASET_PASS_SECTION):
        view_source = context.load_labelled_splits(2 * size).train if supersample else train
        measure = partial(_measure_acquisition, context, context.splits.train)
        tensors = load_or_compute_tensors(context.get_cache_path("acquisition"), measure)
    acquisition = AcquisitionParameters(**tensors)
    encoder = ViewEncoder(view_source.cache_on_gpu(device_context), acquisition, codec, checkpoint)
    if context.recipe.denoiser.cache_latents:
        views = context.load_or_compute_rounds(_VIEW_ROUNDS, deadline, encoder.encode_dataset)
        sample_views = build_cached_sampler(views, device_context)
        sample_upright, first_view = build_cached_sampler(views[:2], device_context), views[0]
    else:
        sample_views, sample_upright = encoder.sample_augmented, encoder.sample_upright
        reference = train.select_first(MAX_REFERENCE_IMAGES)
        first_view = replace(encoder, dataset=reference).encode_dataset(0)
    with time_section(DATASET_PASS_SECTION):
        lesion_areas = _measure_lesion_areas(context, train)
    statistics = _save_statistics(context, first_view["latents"], acquisition, lesion_areas)

    held_out = held_out.select_first(MAX_VALIDATION_IMAGES)
    held_out_acquisition = AcquisitionParameters(**_measure_acquisition(context, held_out))
    held_out_view = ViewEncoder(held_out, held_out_acquisition, codec, checkpoint).encode_dataset(0)
    task = DenoiserTask(
        ImageGenerator.from_checkpoint(checkpoint),
        LatentDataset(
            train.grades,
            statistics.compute_appearance(acquisition),
            build_context(acquisition, lesion_areas),
            sample_views,
            _load_structures(context, "train", context.splits.train),
            sample_upright,
        ),
        LatentDataset(
            held_out.grades,
            statistics.compute_appearance(held_out_acquisition),
            build_context(held_out_acquisition, _measure_lesion_areas(context, held_out)),
            build_cached_sampler([held_out_view], device_context),
            _load_structures(context, "held_out", held_out),
        ),
        name,
    )
    if context.base_checkpoint and not checkpoint.has_tensors(name):
        task.denoiser.load_state_dict(context.base_checkpoint.load_tensors(name))
    return TrainingSetup(task.denoiser, task)


DENOISER_SPEC = ComponentSpec(
    "denoiser",
    _build_setup,
    dependencies=(
        "segmenter",
        "mask_autoencoder",
        "lesion_autoencoder",
        "autoencoder",
        "structure",
    ),
    retrain_on_fine_tuning=True,
    fine_tuning_schedule=FineTuningSchedule(
        50, 0.4, max_batch_size=32, max_epochs=80, min_steps=50
    ),
    architecture_keys=("shape", "objective", "grade", "structure", "context"),
    rounds=_VIEW_ROUNDS,
)
SPECS = [DENOISER_SPEC, replace(DENOISER_SPEC, name="mask_denoiser")]
