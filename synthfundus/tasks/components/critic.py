"""Trains a patch discriminator to separate real from generated images or masks, as a filter."""

from dataclasses import dataclass
from functools import partial
from itertools import batched

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

from ...config.components import CriticConfig
from ...datasets.fundus_dataset import DatasetSplits
from ...model.components import load_patch_discriminator
from ...model.generator import ImageGenerator
from ...networks.patch_discriminator import compute_real_probability
from ...runtime.device import DeviceContext
from ...runtime.logging import log_info
from ...runtime.profiling import time_section
from ...runtime.seeding import fork_seeded_rng
from ...storage.tensor_io import TensorDict, concatenate_batches, load_or_compute_tensors
from ...training.task import ValidationResults
from ...transforms.batch import ImageBatch
from ...transforms.normalization import to_raw_channels
from ..context import MAX_VALIDATION_IMAGES, TrainingContext
from ..spec import ComponentSpec, TrainingSetup

# A dry run generates this many pairs, and extrapolates the timing with this label.
DRY_RUN_SAMPLE_COUNT, GENERATION_SECTION = 16, "critic samples"


@dataclass(frozen=True)
class CriticTask:
    """Binary classification of raw pixels. The last eighth of `generated` is held out."""

    channels: range
    splits: DatasetSplits
    generated: ImageBatch
    batch_size: int
    device_context: DeviceContext

    def sample_batch(self, batch_size: int) -> Tensor:
        """Return real examples and then as many generated ones, (batch, channels, size, size)."""
        count, train = batch_size // 2, self.splits.train
        real = train.get_batch(torch.randint(len(train), (count,)), self.device_context.device)
        generated = self.generated.select(torch.randint(self._training_count, (count,)))
        return self._stack_inputs(real, generated)

    def compute_loss(self, network: nn.Module, inputs: Tensor) -> Tensor:
        """Return the binary cross-entropy."""
        real, generated = compute_real_probability(network(inputs)).clamp(1e-6, 1 - 1e-6).chunk(2)
        return -(real.log() + (1 - generated).log()).mean() / 2

    def validate(self, network: nn.Module) -> ValidationResults:
        """Return the AUROC of held-out real against generated examples."""
        device = self.device_context.device
        real = next(self.splits.held_out.iter_batches(MAX_VALIDATION_IMAGES, device))
        indices = torch.arange(self._training_count, len(self.generated))[:MAX_VALIDATION_IMAGES]
        batches = self._stack_inputs(real, self.generated.select(indices)).split(self.batch_size)
        with self.device_context.autocast():
            scores = torch.cat([compute_real_probability(network(x)) for x in batches])
        return {"auroc": float(roc_auc_score(np.arange(len(scores)) < len(real), scores.cpu()))}

    @property
    def _training_count(self) -> int:
        return len(self.generated) * 7 // 8

    def _stack_inputs(self, *batches: ImageBatch) -> Tensor:
        device = self.device_context.device
        return torch.cat(
            [
                to_raw_channels(x.to(device))[:, self.channels.start : self.channels.stop]
                for x in batches
            ]
        )


def _generate_pairs(context: TrainingContext, count: int) -> TensorDict:
    log_info("Generating pairs for the critics")
    # A separate seed, because a resumed run finds the cache and skips these random draws.
    with fork_seeded_rng(context.run.seed, "pairs"):
        generator = ImageGenerator.from_checkpoint(context.checkpoint)
    batches = batched(context.build_requests(range(count)), context.recipe.batch_size)
    fields = (vars(generator(requests)).items() for requests in batches)
    return concatenate_batches([{key: x for key, x in items if x is not None} for items in fields])


def _build_setup(context: TrainingContext, name: str, _deadline: float) -> TrainingSetup:
    config = context.recipe.get_component(name, CriticConfig)
    with time_section(GENERATION_SECTION):
        generated = load_or_compute_tensors(
            context.get_cache_path(f"generated{config.sample_count}"),
            partial(_generate_pairs, context, config.sample_count),
        )
    task = CriticTask(
        context.recipe.get_pixel_channels(name),
        context.load_labelled_splits(),
        ImageBatch(**generated),
        config.schedule.batch_size,
        context.device_context,
    )
    return TrainingSetup(load_patch_discriminator(context.checkpoint, name), task)


SPECS = [
    ComponentSpec(
        name,
        _build_setup,
        dependencies=("mask_denoiser", "denoiser", "student"),
        retrain_on_fine_tuning=True,
        dry_run_overrides={"sample_count": DRY_RUN_SAMPLE_COUNT},
    )
    for name in ("image_critic", "mask_critic")
]
