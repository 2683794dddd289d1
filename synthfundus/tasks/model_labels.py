"""Model-labelled grades, for fine-tuning on photographs that lack some or all labels."""

from dataclasses import replace

import torch

from ..datasets.fundus_dataset import DatasetSplits
from ..filters.grader_inference import GraderInference
from ..filters.quality import GradeFilter
from ..model.components import load_grader
from ..runtime.grades import UNGRADED
from ..runtime.profiling import time_section
from ..storage.manifests import ModelManifest
from ..storage.tensor_io import TensorDict, load_or_compute_tensors
from .context import DATASET_PASS_SECTION, TrainingContext


def label_ungraded_images(context: TrainingContext, base: ModelManifest) -> TrainingContext:
    """Return `context` with every missing grade predicted by the grader, a copy of `base`'s.

    Left ungraded, the photographs would train only the unconditional prediction, which
    classifier-free guidance steers away from.
    """
    checkpoint, device_context = context.checkpoint, context.device_context

    def predict_grades() -> TensorDict:
        grader = GraderInference(load_grader(checkpoint), checkpoint.normalization, device_context)
        grades = {}
        for name, split in context.splits._asdict().items():
            batches = split.iter_batches(context.recipe.batch_size, device_context.device)
            scores = torch.cat([grader(images).grades.cpu() for images in batches])
            grades[name] = split.grades.where(split.grades != UNGRADED, scores.round().long())
        return grades

    with time_section(DATASET_PASS_SECTION):
        grades = load_or_compute_tensors(context.get_cache_path("grades"), predict_grades)
    splits = {name: replace(x, grades=grades[name]) for name, x in context.splits._asdict().items()}
    return replace(
        context,
        splits=DatasetSplits(**splits),
        annotated_splits=context.splits,
        # The grader's error on its own labels is no estimate of its error on true grades.
        inherited_thresholds={GradeFilter.name: base.thresholds[GradeFilter.name]},
    )
