"""Trains the realism filter's discriminator on the grader's features."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

from ...config.components import DiscriminatorConfig
from ...datasets.fundus_dataset import FundusDataset, sample_balanced_indices
from ...filters.grader_inference import GraderInference
from ...model.components import load_discriminator, load_grader
from ...model.generator import ImageGenerator
from ...runtime.device import to_device
from ...runtime.logging import log_info
from ...runtime.profiling import time_section
from ...runtime.seeding import fork_seeded_rng
from ...storage.tensor_io import TensorDict, load_or_compute_tensors
from ...training.task import ValidationResults
from ...transforms.corruptions import corrupt_images
from ..context import (
    CALIBRATION_SECTION,
    MAX_REFERENCE_IMAGES,
    MAX_VALIDATION_IMAGES,
    SamplingRounds,
    TrainingContext,
)
from ..spec import ComponentSpec, TrainingSetup

# The cache of the tensors in `DiscriminatorTask`, which calibration also reads.
FEATURE_CACHE_NAME = "features"
MAX_CORRUPTED_IMAGES = 192
_IMAGES_PER_CORRUPTION = 8
# Soft targets keep the logits finite, so that they still rank images once the classes separate.
# Without corrupted photographs as the lowest class, blur and noise outrank generated images.
_REAL_TARGET, _GENERATED_TARGET, _CORRUPTED_TARGET = 0.98, 0.15, 0.0
_GENERATION_ROUNDS = SamplingRounds(
    "discriminator.sampling_rounds",
    lambda recipe: recipe.get_component("discriminator", DiscriminatorConfig).sampling_rounds,
    allowed_counts=range(2, 65),
    time_fraction=0.9,
)


@dataclass(frozen=True)
class DiscriminatorTask:
    """Soft-label classification of features (n, width) as real, generated or corrupted."""

    real: Tensor
    real_grades: Tensor
    generated: Tensor
    corrupted: Tensor
    held_out_real: Tensor
    held_out_generated: Tensor

    def sample_batch(self, batch_size: int) -> tuple[Tensor, Tensor]:
        """Return equally many features of each class, and their targets."""
        count = batch_size // 3 or 1
        # Generated images are grade-balanced; unless real ones are too, disease predicts the class.
        indices = [sample_balanced_indices(self.real_grades, count)]
        classes, device = (self.real, self.generated, self.corrupted), self.real.device
        indices += [torch.randint(len(features), (count,)) for features in classes[1:]]
        features = [x[to_device(rows, device)] for x, rows in zip(classes, indices, strict=True)]
        targets = torch.tensor([_REAL_TARGET, _GENERATED_TARGET, _CORRUPTED_TARGET])
        return torch.cat(features), to_device(targets.repeat_interleave(count), device)

    def compute_loss(self, network: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        """Return the binary cross-entropy."""
        features, targets = batch
        return F.binary_cross_entropy_with_logits(network(features)[:, 0], targets)

    def validate(self, network: nn.Module) -> ValidationResults:
        """Return the AUROC of held-out real against generated images."""
        logits = network(torch.cat([self.held_out_real, self.held_out_generated]))[:, 0].cpu()
        is_real = np.arange(len(logits)) < len(self.held_out_real)
        return {"auroc": float(roc_auc_score(is_real, logits))}


def _extract_features(context: TrainingContext, deadline: float) -> TensorDict:
    log_info("Generating images for the discriminator")
    checkpoint, (train, held_out) = context.checkpoint, context.splits
    batch_size, device = context.recipe.batch_size, context.device_context.device
    grader = GraderInference(
        load_grader(checkpoint), checkpoint.normalization, context.device_context
    )
    generator = ImageGenerator.from_checkpoint(checkpoint)
    generated: list[Tensor] = []

    def generate_round(index: int) -> None:
        requests = context.build_requests(range(index * batch_size, (index + 1) * batch_size))
        generated.append(grader(generator(requests)).features)

    def extract_real(dataset: FundusDataset) -> Tensor:
        return torch.cat([grader(x).features for x in dataset.iter_batches(batch_size, device)])

    held_out_rounds = context.run_rounds(_GENERATION_ROUNDS, deadline, generate_round) // 3 or 1
    clean = train.select_first(MAX_CORRUPTED_IMAGES).iter_batches(_IMAGES_PER_CORRUPTION, device)
    corrupted = (corrupt_images(images, index) for index, images in enumerate(clean))
    with time_section(CALIBRATION_SECTION):
        return {
            "real": extract_real(train.select_first(MAX_REFERENCE_IMAGES)),
            "held_out_real": extract_real(held_out.select_first(MAX_VALIDATION_IMAGES)),
            "corrupted": torch.cat([grader(images).features for images in corrupted]),
            "generated": torch.cat(generated[held_out_rounds:]),
            "held_out_generated": torch.cat(generated[:held_out_rounds]),
        }


def _build_setup(context: TrainingContext, _name: str, deadline: float) -> TrainingSetup:
    # A separate seed, because a resumed run finds the cache and skips these random draws.
    with fork_seeded_rng(context.run.seed, "features"):
        extract = partial(_extract_features, context, deadline)
        cached = load_or_compute_tensors(context.get_cache_path(FEATURE_CACHE_NAME), extract)
    features = {name: x.to(context.device_context.device) for name, x in cached.items()}
    grades = context.splits.train.select_first(MAX_REFERENCE_IMAGES).grades
    network = load_discriminator(context.checkpoint, features["real"].shape[1])
    return TrainingSetup(network, DiscriminatorTask(**features, real_grades=grades))


SPECS = [
    ComponentSpec(
        "discriminator",
        _build_setup,
        dependencies=("grader", "mask_denoiser", "denoiser", "student"),
        retrain_on_fine_tuning=True,
        rounds=_GENERATION_ROUNDS,
    )
]
