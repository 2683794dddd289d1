"""Distills the guided teacher's sampling trajectories into a few-step student.

Each student step starts from the student's previous output and targets the teacher's trajectory,
so later steps learn to correct earlier ones (Zhou et al., 2024). The squared error alone blurs
detail, so discriminators also compare samples with photographs of the same grade.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from ...config.components import StudentConfig
from ...diffusion.sampling import iter_trajectory
from ...losses.adversarial import balance_gradients, compute_gan_loss, normalize_feature_maps
from ...model.components import load_denoiser, load_grader, load_student
from ...model.generator import ImageGenerator, SampleRequest
from ...networks.backbones import get_stage_widths
from ...networks.conditioning import Condition
from ...networks.discriminators import (
    AdversarialPair,
    ImageDiscriminator,
    LatentDiscriminator,
    ProjectionDiscriminator,
)
from ...networks.student import Student
from ...runtime.device import to_device
from ...runtime.logging import log_info
from ...storage.tensor_io import TensorDict, concatenate_batches
from ...training.task import ValidationResults
from ...transforms.augmentation import sample_crops
from ..context import SamplingRounds, TrainingContext
from ..latents import ViewSampler, build_cached_sampler
from ..spec import ComponentSpec, FineTuningSchedule, TrainingSetup
from .denoiser import (
    DENOISER_SPEC,
    ConditionedLatents,
    DenoiserTask,
    compute_fov_weighted_mean,
    render_sample_sheet,
)

_BATCHES_PER_ROUND = 2
# The probability that a trajectory has a severity between two grades.
_FRACTIONAL_SEVERITY_PROBABILITY = 0.3
# The last student step is shorter by this fraction, because no later step corrects its errors.
_LAST_STEP_REDUCTION = 0.6
_MIN_LATENT_CROP_SIZE = 8
# Keeps the discriminators' gradients from dominating gradient clipping.
_GAN_LOSS_SCALE = 0.1
_CONDITION_FIELDS = ("severity", "grade_mask", "appearance", "disc_position", "fov_mask", "context")
_TRAJECTORY_ROUNDS = SamplingRounds(
    "student.sampling_rounds",
    lambda recipe: recipe.get_component("student", StudentConfig).sampling_rounds,
    allowed_counts=range(2, 1025),
    time_fraction=0.35,
    cache_name="paths",
)


def select_distillation_steps(teacher_step_count: int, student_step_count: int) -> list[int]:
    """Return the teacher step index at which each student step begins, then the final index."""
    stride = (teacher_step_count - student_step_count) / (student_step_count - _LAST_STEP_REDUCTION)
    offsets_from_end = (
        remaining + round(stride * (remaining - _LAST_STEP_REDUCTION))
        for remaining in range(1, student_step_count + 1)
    )
    return sorted(teacher_step_count - offset for offset in (0, *offsets_from_end))


@torch.no_grad()
def sample_teacher_trajectories(teacher: ImageGenerator) -> TensorDict:
    """Return one round of `trajectories` (n, steps + 1, ...), their `times` and conditions."""
    return concatenate_batches([_sample_trajectories(teacher) for _ in range(_BATCHES_PER_ROUND)])


def _sample_trajectories(teacher: ImageGenerator) -> TensorDict:
    recipe, count = teacher.recipe, teacher.recipe.batch_size
    grades = torch.randint(len(recipe.classes), (count,)).float()
    if recipe.denoiser.grade != "one_hot":
        is_whole = torch.rand(count) > _FRACTIONAL_SEVERITY_PROBABILITY
        grades = grades.where(is_whole, recipe.classes.max_grade * torch.rand(count))
    severities = grades.tolist()
    noise_seeds, acquisition_seeds = torch.randint(1 << 53, (2, count)).tolist()
    requests = list(map(SampleRequest, severities, noise_seeds, acquisition_seeds))
    acquisition, fov_masks = teacher.sample_acquisition(requests)
    condition = teacher.sample_condition(requests, acquisition, fov_masks)
    predictor = teacher.build_predictor(condition, recipe.sampling)
    objective, noise = recipe.denoiser.build_objective(), teacher.sample_noise(noise_seeds)
    states = [*iter_trajectory(predictor, objective, recipe.sampling, noise)]
    indices = select_distillation_steps(len(states) - 1, recipe.student_step_count)
    times, latents = zip(*(states[index] for index in indices), strict=True)
    trajectories = torch.stack(latents, 1).half()
    # A single overflowed trajectory would end the student's training, so another replaces it.
    is_finite = trajectories.isfinite().flatten(1).all(1)
    rows = torch.arange(count, device=noise.device).where(is_finite, is_finite.int().argmax())
    return {
        "trajectories": trajectories[rows],
        "times": torch.tensor(times).expand(count, -1),
        **{name: condition._asdict()[name][rows] for name in _CONDITION_FIELDS},
    }


@dataclass(frozen=True)
class StudentTask:
    """Trajectory regression and adversarial losses for an `AdversarialPair`.

    Attributes:
        teacher_task: Provides the teacher and the latents of real photographs.
        rounds: Results of `sample_teacher_trajectories`. The first is held out.
        perceptual_network: The grader's backbone, if there is a feature discriminator.
    """

    teacher_task: DenoiserTask
    rounds: list[TensorDict]
    perceptual_network: nn.Module | None = None

    @property
    def teacher(self) -> ImageGenerator:
        """The generator being distilled."""
        return self.teacher_task.generator

    def sample_batch(self, batch_size: int) -> tuple[ConditionedLatents, ConditionedLatents]:
        """Return teacher trajectories and the latents of real photographs."""
        indices = torch.randint(len(self.rounds[0]["trajectories"]), (batch_size,))
        trajectories = self._load_examples(self._trajectory_sampler(indices))
        return trajectories, self.teacher_task.sample_upright_batch(batch_size)

    @cached_property
    def _trajectory_sampler(self) -> ViewSampler:
        return build_cached_sampler(self.rounds[1:], self.teacher.device_context)

    def compute_loss(
        self, network: nn.Module, batch: tuple[ConditionedLatents, ConditionedLatents]
    ) -> Tensor:
        """Return the sum of the student's and the discriminators' losses."""
        return network(self._compute_pair_loss, *batch)

    def _compute_pair_loss(
        self,
        student: Student,
        discriminators: nn.ModuleDict,
        teacher_batch: ConditionedLatents,
        real_batch: ConditionedLatents,
    ) -> Tensor:
        (trajectories, condition), (real, real_condition) = teacher_batch, real_batch
        config = self.teacher.recipe.student
        assert config is not None
        outputs = student(trajectories[:, 0], condition)
        outputs, latent_inputs = balance_gradients(outputs, config.adversarial_weight)
        outputs, decoder_inputs = balance_gradients(outputs, config.feature_adversarial_weight)
        errors = (outputs - trajectories[:, 1:]).square().sum(1)
        loss = compute_fov_weighted_mean(errors, condition, self.teacher.normalization)
        max_grade = self.teacher.recipe.classes.max_grade
        real_grades, generated_grades = (
            _scale_grades(x, max_grade) for x in (real_condition, condition)
        )
        loss = loss + _GAN_LOSS_SCALE * compute_gan_loss(
            discriminators["latents"], [real_grades, real], [generated_grades, latent_inputs[:, -1]]
        )
        if self.perceptual_network is None:
            return loss
        real_maps, generated_maps = normalize_feature_maps(
            self._extract_features(real), self._extract_features(decoder_inputs[:, -1])
        )
        return loss + _GAN_LOSS_SCALE * compute_gan_loss(
            discriminators["features"],
            [real_grades, *real_maps],
            [generated_grades, *generated_maps],
        )

    def _extract_features(self, latents: Tensor) -> list[Tensor]:
        """Return a decoded random crop of each example, followed by its feature maps."""
        assert self.perceptual_network is not None
        side = latents.shape[-1]
        crop_size = max(side // 2, min(side, _MIN_LATENT_CROP_SIZE))
        crops = sample_crops(latents, crop_size, 1, mirror=False)
        images = replace(self.teacher, codec_count=1).decode_latents(crops)
        return [images, *(features.float() for features in self.perceptual_network(images))]

    def validate(self, network: nn.Module) -> ValidationResults:
        """Return the final sample's error on the held-out round and a sheet of samples."""
        assert isinstance(network, AdversarialPair)
        trajectories, condition = self._load_examples(self.rounds[0])
        with self.teacher.device_context.autocast():
            samples = network.generator(trajectories[:, 0], condition)[:, -1]
        errors = (samples - trajectories[:, -1]).square()
        error = compute_fov_weighted_mean(errors, condition, self.teacher.normalization)
        sheet = render_sample_sheet(self.teacher, "student", network.generator)
        return {"sample_error": float(error), "samples": sheet}

    def _load_examples(self, tensors: TensorDict) -> ConditionedLatents:
        device, names = self.teacher.device_context.device, ("trajectories", *_CONDITION_FIELDS)
        fields = {name: to_device(tensors[name], device).float() for name in names}
        return fields.pop("trajectories"), Condition(**fields)


def _scale_grades(condition: Condition, max_grade: int) -> Tensor:
    """Map severities to [-1, 1], and ungraded examples to 0."""
    return condition.grade_mask * (2 * condition.severity / max_grade - 1)


def _build_discriminators(
    latent_channels: int, width: int, perceptual_network: nn.Module | None
) -> nn.ModuleDict:
    networks: dict[str, nn.Module] = {"latents": LatentDiscriminator(latent_channels, width)}
    if perceptual_network is not None:
        stage_widths = get_stage_widths(perceptual_network)
        networks["features"] = ImageDiscriminator(stage_widths, width * 3 // 4 or 1)
    return nn.ModuleDict({name: ProjectionDiscriminator(x) for name, x in networks.items()})


def _build_setup(context: TrainingContext, name: str, deadline: float) -> TrainingSetup:
    checkpoint, recipe, base = context.checkpoint, context.recipe, context.base_checkpoint
    teacher_task = DENOISER_SPEC.build_setup(context, deadline).task
    assert isinstance(teacher_task, DenoiserTask)
    log_info("Sampling the teacher's trajectories")
    student, config = load_student(checkpoint), recipe.get_component(name, StudentConfig)
    rounds = context.load_or_compute_rounds(
        _TRAJECTORY_ROUNDS, deadline, lambda _: sample_teacher_trajectories(teacher_task.generator)
    )
    student.times.copy_(rounds[0]["times"][0])
    if base and base.recipe.student_step_count == recipe.student_step_count:
        student.apply_distillation_delta(load_student(base), load_denoiser(base))
    uses_features = config.feature_adversarial_weight and recipe.is_graded
    perceptual_network = load_grader(checkpoint).backbone if uses_features else None
    discriminators = _build_discriminators(
        recipe.get_latent_channel_count("denoiser"), config.discriminator_width, perceptual_network
    )
    pair = context.device_context.prepare_for_inference(AdversarialPair(student, discriminators))
    task = StudentTask(teacher_task, rounds, perceptual_network)
    return TrainingSetup(pair, task, saved_network=student)


SPECS = [
    ComponentSpec(
        "student",
        _build_setup,
        dependencies=("mask_denoiser", "denoiser", "grader"),
        retrain_on_fine_tuning=True,
        fine_tuning_schedule=FineTuningSchedule(
            25, 0.6, max_batch_size=8, max_epochs=None, min_steps=20
        ),
        rounds=_TRAJECTORY_ROUNDS,
    )
]
