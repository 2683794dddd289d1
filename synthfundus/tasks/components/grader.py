"""Trains the grader with the CORAL ordinal loss on augmented photographs."""

import torch
from torch import Tensor, nn

from ...config.components import GraderConfig
from ...datasets.fundus_dataset import DatasetSplits, sample_balanced_indices
from ...filters.grader_inference import GraderInference
from ...losses.coral import compute_coral_loss
from ...metrics.ordinal import compute_balanced_qwk
from ...model.checkpoint import Checkpoint
from ...model.components import load_grader
from ...networks.grader import Grader
from ...runtime.device import to_device
from ...training.task import ValidationResults
from ..context import TrainingContext
from ..spec import ComponentSpec, FineTuningSchedule, TrainingSetup

_VALIDATION_IMAGE_COUNT = 400


class GraderTask:
    """Ordinal regression on grade-balanced batches of the graded photographs."""

    def __init__(self, checkpoint: Checkpoint, splits: DatasetSplits) -> None:
        self.config = checkpoint.recipe.get_component("grader", GraderConfig)
        self.normalization = checkpoint.normalization
        self.device_context = checkpoint.device_context
        self.train = splits.train.select_graded().cache_on_gpu(self.device_context)
        self.held_out = splits.held_out.select_graded().select_first(_VALIDATION_IMAGE_COUNT)

    def sample_batch(self, batch_size: int) -> tuple[Tensor, Tensor]:
        """Return normalized images (batch, 3, size, size) and their grades (batch,)."""
        device = self.device_context.device
        indices = sample_balanced_indices(self.train.grades, batch_size)
        images = self.train.get_batch(indices, device)
        inputs = self.normalization.augment(images, self.config.augmentation)
        return inputs, to_device(self.train.grades[indices], device)

    def compute_loss(self, network: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        """Return the CORAL loss."""
        inputs, grades = batch
        return compute_coral_loss(network(inputs)[0], grades)

    def validate(self, network: nn.Module) -> ValidationResults:
        """Return the grade-balanced quadratic weighted kappa."""
        assert isinstance(network, Grader)
        grader = GraderInference(network, self.normalization, self.device_context)
        batch_size, device = self.config.schedule.batch_size, self.device_context.device
        batches = self.held_out.iter_batches(batch_size, device)
        scores = torch.cat([grader(images).grades.cpu() for images in batches])
        return {
            "qwk": compute_balanced_qwk(
                self.held_out.grades.numpy(), scores.numpy(), len(network.thresholds) + 1
            )
        }


def _build_setup(context: TrainingContext, name: str, _deadline: float) -> TrainingSetup:
    network = load_grader(context.base_checkpoint or context.checkpoint)
    if context.base_checkpoint and context.base_checkpoint.recipe.classes != context.recipe.classes:
        network.reset_thresholds(len(context.recipe.classes))
    if context.recipe.pretrained and not context.base_checkpoint:
        config = context.recipe.get_component(name, GraderConfig)
        network.backbone = context.load_pretrained_backbone(config.backbone)
    return TrainingSetup(network, GraderTask(context.checkpoint, context.splits))


SPECS = [
    ComponentSpec(
        "grader",
        _build_setup,
        uses_mask_labels=False,
        retrain_on_fine_tuning=True,
        fine_tuning_schedule=FineTuningSchedule(
            20, 0.4, max_batch_size=16, max_epochs=20, min_steps=20
        ),
        architecture_keys=("backbone", "max_pool"),
        list_backbones=lambda recipe: [recipe.get_component("grader", GraderConfig).backbone],
    )
]
