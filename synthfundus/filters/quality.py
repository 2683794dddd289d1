"""Filters on grade agreement and realism."""

import torch
from torch import Tensor

from ..config.components import CriticConfig
from ..config.recipe import Recipe
from ..model.components import load_discriminator, load_patch_discriminator
from ..networks.patch_discriminator import compute_real_probability
from ..storage.tensor_io import TensorDict
from ..transforms.normalization import to_raw_channels
from .base import CalibrationScores, CandidateBatch, Filter, FilterContext, compute_upper_quantile

# The fraction of any one grade that `GradeFilter` may reject, as a multiple of its overall rate.
_MAX_GRADE_RATE_RATIO = 2
_IMAGES_PER_PRINCIPAL_COMPONENT, _MAX_GAUSSIAN_RANK = 100, 4
# The file of the Gaussian that `fit_gaussian` returns.
GAUSSIAN_NAME = "real_features"


class GraderBasedFilter(Filter):
    """A filter that reads the grader's output. One forward pass serves all of them."""

    def __init__(self, context: FilterContext) -> None:
        super().__init__(context)
        self.grader = context.grader

    @classmethod
    def is_applicable(cls, context: FilterContext) -> bool:
        return context.has_grader


class GradeFilter(GraderBasedFilter):
    """Rejects images whose predicted grade is far from their target severity."""

    name, column = "grade", "grade_error"
    description = "Absolute difference between the grader's expected grade and `severity`"

    def compute_scores(self, candidates: CandidateBatch) -> Tensor:
        return (candidates.get_grader_output(self.grader).grades - candidates.severities).abs()

    @classmethod
    def select_threshold(cls, scores: CalibrationScores, recipe: Recipe) -> float:
        # A grader trained on few photographs underestimates the top grade, and would reject it.
        max_rate = _MAX_GRADE_RATE_RATIO * recipe.filters.grade
        thresholds = [
            compute_upper_quantile(scores.clean[scores.grades == grade], max_rate)
            for grade in scores.grades.unique()
        ]
        threshold = max(super().select_threshold(scores, recipe), *thresholds)
        # However noisy the grader is, reject an error above 1.5 of the ICDR scale's 4 steps. With
        # two classes, reject an image that is nearer the other class.
        return min(threshold, max(1.5 / 4 * recipe.classes.max_grade, 0.5))


class DiscriminatorFilter(GraderBasedFilter):
    """Rejects the images that a discriminator on the grader's features finds least realistic."""

    name, column = "discriminator", "synthetic_logit"
    description = "A discriminator's logit that the image is synthetic"

    def __init__(self, context: FilterContext) -> None:
        super().__init__(context)
        feature_width = self.grader.network.feature_width
        self._discriminator = load_discriminator(context.checkpoint, feature_width)

    def compute_scores(self, candidates: CandidateBatch) -> Tensor:
        return -self._discriminator(candidates.get_grader_output(self.grader).features)[:, 0]

    @classmethod
    def select_threshold(cls, scores: CalibrationScores, recipe: Recipe) -> float:
        # It detects nearly every generated image, so it rejects only the least realistic fraction.
        assert scores.generated is not None
        min_threshold = compute_upper_quantile(scores.generated, recipe.filters.least_real)
        return max(super().select_threshold(scores, recipe), min_threshold)


class FeatureDistanceFilter(GraderBasedFilter):
    """Rejects outliers from a Gaussian fitted to the training images' grader features.

    The score, a Mahalanobis distance per feature, is the per-image counterpart of the Fréchet
    distance.
    """

    name, column = "distance", "feature_distance"
    description = "Mahalanobis distance from the training images, in the grader's features"

    def __init__(self, context: FilterContext) -> None:
        super().__init__(context)
        self._gaussian = context.checkpoint.load_tensors(GAUSSIAN_NAME)

    def compute_scores(self, candidates: CandidateBatch) -> Tensor:
        features = candidates.get_grader_output(self.grader).features
        whitened = (features - self._gaussian["mean"]) @ self._gaussian["whiten"]
        return whitened.square().mean(1).sqrt()


class CriticFilter(Filter):
    """Rejects pairs by one of ReTree's patch discriminators, at the recipe's fixed threshold."""

    requires_pair_model = True

    def __init__(self, context: FilterContext) -> None:
        super().__init__(context)
        self._discriminator = load_patch_discriminator(context.checkpoint, self.name)
        channels = context.recipe.get_pixel_channels(self.name)
        self._channels = slice(channels.start, channels.stop)

    @classmethod
    def is_applicable(cls, context: FilterContext) -> bool:
        return context.pairs and cls.name in context.recipe.component_names

    def compute_scores(self, candidates: CandidateBatch) -> Tensor:
        with self.device_context.autocast():
            logits = self._discriminator(to_raw_channels(candidates.images)[:, self._channels])
            return 1 - compute_real_probability(logits)

    @classmethod
    def select_threshold(cls, scores: CalibrationScores, recipe: Recipe) -> float:
        return 1 - recipe.get_component(cls.name, CriticConfig).threshold


class ImageCriticFilter(CriticFilter):
    """The patch discriminator of images."""

    name, column = "image_critic", "image_critic_doubt"
    description = "A patch discriminator's probability that the image is synthetic"


class MaskCriticFilter(CriticFilter):
    """The patch discriminator of vessel masks."""

    name, column = "mask_critic", "mask_critic_doubt"
    description = "A patch discriminator's probability that the mask is synthetic"


def fit_gaussian(features: Tensor) -> TensorDict:
    """Fit the Gaussian of `FeatureDistanceFilter` by probabilistic PCA of standardized features.

    A full covariance would fit its own images so much better than others that the distance
    revealed which photographs trained the model.

    Args:
        features: Grader features (count, width).

    Returns:
        `mean` (width,); `whiten` (width, width), which maps centred features to unit covariance;
        and `rank`, the number of principal components.
    """
    features = features.cpu().double()
    count, width = features.shape
    mean, std = features.mean(0), features.std(0)
    # A channel that is rarely active must not turn one faint response into a huge distance.
    std = std + 0.1 * std.mean() + 1e-9
    variances, axes = torch.linalg.eigh(((features - mean) / std).T.cov())
    rank = min(count // _IMAGES_PER_PRINCIPAL_COMPONENT, _MAX_GAUSSIAN_RANK, width - 1)
    variances = variances.clamp(min=1e-6)
    residual_gain = variances[: width - rank].mean().rsqrt()
    # Symmetric whitening, since the residual eigenvectors would still describe single images.
    principal_axes, gains = axes[:, width - rank :], variances[width - rank :].rsqrt()
    correction = (principal_axes * (gains - residual_gain)) @ principal_axes.T
    whiten = (residual_gain * torch.eye(width) + correction) / std[:, None]
    return {"mean": mean.float(), "whiten": whiten.float(), "rank": torch.tensor(rank)}


def is_low_rank(gaussian: TensorDict) -> bool:
    """Return whether a stored Gaussian has the limited rank of `fit_gaussian`."""
    return "rank" in gaussian
