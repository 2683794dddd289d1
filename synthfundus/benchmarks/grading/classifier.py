"""Training of one arm's classifier: the whole network, or its last layers on cached activations."""

import copy
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...config.schedule import ScheduleConfig
from ...losses.coral import compute_coral_loss
from ...networks.classifier import BackboneSplit, OrdinalHead, PooledBackbone
from ...runtime.device import DeviceContext, to_device
from ...runtime.errors import UserError
from ...runtime.grades import LabelScale
from ...runtime.seeding import fork_seeded_rng
from ...storage.tensor_io import TensorDict
from ...training.loop import TrainingRun, train_network
from ...training.task import ValidationResults
from .activations import ActivationCache, augment_images, iter_normalized_batches
from .arms import Arm, Mixture
from .pools import REAL, ImagePool

# What trains besides the head: nothing, a ResNet's third stage, or the whole backbone.
type TrainingMode = Literal["frozen", "partial", "fine-tune"]

# The L2 penalty on the head is this over the real image count; a fixed one underfits large data.
HEAD_PENALTY = 0.6
# The minimum of that count, or the penalty would keep an arm from using its added images.
_MIN_PENALTY_IMAGE_COUNT = 200
_HEAD_LEARNING_RATE = 0.05
_BACKBONE_LEARNING_RATES = {"frozen": 3e-4, "partial": 3e-3, "fine-tune": 3e-4}
_PREDICTION_BATCH_SIZE = 32


class ClassifierConfig(NamedTuple):
    """The classifier that every arm trains. `backbone` is a timm model name."""

    backbone: str
    pretrained: bool
    mode: TrainingMode
    steps: int
    classes: LabelScale


class ClassifierTrainer:
    """Trains classifiers from one initial backbone, with temporary files in `cache_directory`.

    Raises:
        UserError: If the mode is `partial`, and the backbone is no ResNet.
    """

    def __init__(
        self, config: ClassifierConfig, device_context: DeviceContext, cache_directory: Path
    ) -> None:
        self.config, self.device_context = config, device_context
        with fork_seeded_rng("backbone"):
            backbone = PooledBackbone(config.backbone, config.pretrained)
        device_context.prepare_for_inference(backbone)
        split = {
            "frozen": BackboneSplit(backbone, nn.Identity(), backbone.feature_width),
            "partial": backbone.split_stages(),
            "fine-tune": BackboneSplit(nn.Identity(), backbone, backbone.feature_width),
        }[config.mode]
        if split is None:
            raise UserError(
                f"--partial needs a ResNet, got --backbone {config.backbone}; use --frozen or "
                "--fine-tune."
            )
        self._split = split
        self._activations = ActivationCache(split.frozen, device_context, cache_directory)

    def train_and_predict(
        self,
        arm: Arm,
        seed: int,
        training_pools: Mapping[str, ImagePool],
        evaluation_pools: Mapping[str, ImagePool],
        checkpoint_directory: Path,
    ) -> TensorDict:
        """Train one classifier, and return its (images, thresholds) logits by evaluation pool.

        Args:
            arm: The mixture of training pools in each phase.
            seed: The training seed.
            training_pools: The images to train on, by the names that `arm` uses.
            evaluation_pools: The images to predict, by name.
            checkpoint_directory: Training resumes from it, and it is deleted afterwards.
        """
        head = OrdinalHead(self._split.feature_width, len(self.config.classes))
        network = nn.Sequential(copy.deepcopy(self._split.trained))
        network.add_module("head", head)
        self.device_context.prepare_for_inference(network)
        run = TrainingRun.without_budget(checkpoint_directory, seed, self.device_context)
        step_counts = np.diff(np.linspace(0, self.config.steps, len(arm.phases) + 1).round())
        for phase, (mixture, step_count) in enumerate(zip(arm.phases, step_counts, strict=True)):
            task = _ClassifierTask(mixture, training_pools, self._sample_inputs, head)
            schedule = self._build_schedule(int(step_count))
            train_network(f"classifier{phase or ''}", network, task, schedule, run, 0)
        logits = {name: self._predict(network, pool) for name, pool in evaluation_pools.items()}
        shutil.rmtree(checkpoint_directory)
        return logits

    def _build_schedule(self, step_count: int) -> ScheduleConfig:
        return ScheduleConfig(
            steps=step_count,
            share=1,
            batch_size=128 if self.config.mode == "frozen" else 32,
            optimizer="adamw",
            learning_rate=_BACKBONE_LEARNING_RATES[self.config.mode],
            learning_rate_overrides={"head": _HEAD_LEARNING_RATE},
            weight_decay=0.05,
            warmup_steps=step_count // 20 + 1,
            ema_span=0,
        )

    def _sample_inputs(self, pool: ImagePool, indices: Tensor) -> Tensor:
        if self.config.mode == "fine-tune":
            return augment_images(pool.dataset.get_batch(indices, self.device_context.device))
        return self._activations.sample_views(pool, indices)

    @torch.no_grad()
    def _predict(self, network: nn.Module, pool: ImagePool) -> Tensor:
        if self.config.mode == "fine-tune":
            batches = iter_normalized_batches(pool, self.device_context)
        else:
            batches = self._activations.iter_originals(pool, _PREDICTION_BATCH_SIZE)
        with self.device_context.autocast():
            return torch.cat([*map(network, batches)]).cpu()


@dataclass(frozen=True)
class _ClassifierTask:
    mixture: Mixture
    pools: Mapping[str, ImagePool]
    sample_inputs: Callable[[ImagePool, Tensor], Tensor]
    head: OrdinalHead

    def sample_batch(self, batch_size: int) -> tuple[Tensor, Tensor]:
        sampled = torch.multinomial(torch.cat([*self.mixture.values()]), batch_size, True)
        inputs, grades = [], []
        for name, weights in self.mixture.items():
            if len(indices := sampled[(sampled >= 0) & (sampled < len(weights))]):
                inputs.append(self.sample_inputs(self.pools[name], indices))
                grades.append(self.pools[name].dataset.grades[indices])
            sampled = sampled - len(weights)
        return torch.cat(inputs), to_device(torch.cat(grades), inputs[0].device)

    def compute_loss(self, network: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        inputs, grades = batch
        image_count = max(len(self.pools[REAL].dataset), _MIN_PENALTY_IMAGE_COUNT)
        penalty = HEAD_PENALTY / image_count * self.head.slopes.square().sum()
        return compute_coral_loss(network(inputs), grades) + penalty

    def validate(self, network: nn.Module) -> ValidationResults:
        return {}
