"""Running a trained grader on a batch of images."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..losses.coral import compute_expected_grade
from ..networks.grader import Grader
from ..runtime.device import DeviceContext, split_for_cache
from ..transforms.batch import ImageBatch
from ..transforms.normalization import Normalization


class GraderOutput(NamedTuple):
    """Expected grades (batch,) between 0 and 4, and pooled features (batch, feature_width)."""

    grades: Tensor
    features: Tensor


@dataclass(frozen=True)
class GraderInference:
    """A grader together with the normalization that it was trained on."""

    network: Grader
    normalization: Normalization
    device_context: DeviceContext

    def __call__(self, images: ImageBatch) -> GraderOutput:
        """Normalize `images` and grade them."""
        return self.predict_normalized(self.normalization.normalize(images)[0])

    @torch.no_grad()
    def predict_normalized(self, normalized: Tensor) -> GraderOutput:
        """Grade images (batch, 3, height, width) that are already normalized."""
        with self.device_context.autocast():
            outputs = map(self.network, split_for_cache(normalized))
            logits, features = map(torch.cat, zip(*outputs, strict=True))
        return GraderOutput(compute_expected_grade(logits), features)
