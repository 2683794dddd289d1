"""Trains the structure encoder contrastively on two augmented views of each photograph."""

import torch
from torch import Tensor, nn

from ...config.components import StructureConfig
from ...config.recipe import Recipe
from ...datasets.fundus_dataset import DatasetSplits, FundusDataset
from ...losses.contrastive import compute_contrastive_accuracy, compute_nt_xent_loss
from ...model.checkpoint import Checkpoint
from ...model.components import load_structure_encoder
from ...networks.backbones import BackboneConfig
from ...training.task import ValidationResults
from ..context import TrainingContext
from ..spec import ComponentSpec, TrainingSetup

_VALIDATION_IMAGE_COUNT = 64


class StructureTask:
    """SimCLR's NT-Xent objective."""

    uses_in_batch_negatives = True

    def __init__(self, checkpoint: Checkpoint, splits: DatasetSplits) -> None:
        self.config = checkpoint.recipe.get_component("structure", StructureConfig)
        self.normalization = checkpoint.normalization
        self.device_context = checkpoint.device_context
        self.train = splits.train
        self.held_out = splits.held_out.select_first(_VALIDATION_IMAGE_COUNT)

    def sample_batch(self, batch_size: int) -> Tensor:
        """Return all first views and then all second views, (2 * batch, 3, size, size)."""
        # Without replacement, because a duplicate would be its own negative.
        return self._sample_views(self.train, torch.randperm(len(self.train))[:batch_size])

    def compute_loss(self, network: nn.Module, views: Tensor) -> Tensor:
        """Return the NT-Xent loss of the projected embeddings."""
        return compute_nt_xent_loss(network(views)[1], self.config.temperature)

    def validate(self, network: nn.Module) -> ValidationResults:
        """Return the fraction of views whose nearest neighbor is the other view of their image."""
        views = self._sample_views(self.held_out, torch.arange(len(self.held_out)))
        with self.device_context.autocast():
            embeddings = [network(x)[1] for x in views.split(self.config.schedule.batch_size)]
        return {"pairing_accuracy": compute_contrastive_accuracy(torch.cat(embeddings))}

    def _sample_views(self, dataset: FundusDataset, indices: Tensor) -> Tensor:
        images = dataset.get_batch(indices, self.device_context.device)
        augmentation = self.config.augmentation
        return torch.cat([self.normalization.augment(images, augmentation) for _ in range(2)])


def _list_backbones(recipe: Recipe) -> list[BackboneConfig]:
    return [recipe.get_component("structure", StructureConfig).shape.backbone]


def _build_setup(context: TrainingContext, _name: str, _deadline: float) -> TrainingSetup:
    network = load_structure_encoder(context.checkpoint)
    if context.recipe.pretrained:
        network.backbone = context.load_pretrained_backbone(*_list_backbones(context.recipe))
    return TrainingSetup(network, StructureTask(context.checkpoint, context.splits))


SPECS = [
    ComponentSpec("structure", _build_setup, uses_mask_labels=False, list_backbones=_list_backbones)
]
