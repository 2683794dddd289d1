"""Distances between two samples of features, each of shape (images, width)."""

import torch
from torch import Tensor

_MAX_NEIGHBOR_COUNT = 5


def compute_fid(features: Tensor, reference_features: Tensor) -> float:
    """Return the Fréchet distance between Gaussians fitted to each sample (Heusel et al., 2017)."""
    features, reference_features = features.double(), reference_features.double()
    a, b = ((x - x.mean(0)) / (len(x) - 1) ** 0.5 for x in (features, reference_features))
    # The trace of sqrt(aᵀa bᵀb) is the sum of the singular values of abᵀ. With fewer images than
    # features that matrix is smaller, and it needs no square root of a singular covariance.
    cross_trace = torch.linalg.svdvals(a @ b.T).sum()
    mean_distance = (features.mean(0) - reference_features.mean(0)).square().sum()
    return float(mean_distance + a.square().sum() + b.square().sum() - 2 * cross_trace)


def compute_kid(features: Tensor, reference_features: Tensor) -> float:
    """Return the unbiased squared MMD under the cubic kernel (Bińkowski et al., 2018)."""

    def compute_kernel(a: Tensor, b: Tensor) -> Tensor:
        return ((a @ b.T).double() / a.shape[1] + 1) ** 3

    within_sample = sum(
        compute_kernel(x, x).fill_diagonal_(0).sum() / (len(x) * (len(x) - 1))
        for x in (features, reference_features)
    )
    return float(within_sample - 2 * compute_kernel(features, reference_features).mean())


def compute_precision_recall_coverage(
    generated_features: Tensor, real_features: Tensor
) -> tuple[float, float, float]:
    """Compare two samples through the k-nearest-neighbor ball around each of their images.

    k is 5, or a quarter of the sample if that is less, so that no ball spans most of a sample.

    Returns:
        Precision, the fraction of generated images inside any real ball; recall, the fraction of
        real images inside any generated ball (Kynkäänniemi et al., 2019); and coverage, the
        fraction of real balls that contain a generated image (Naeem et al., 2020).
    """

    def compute_radii(features: Tensor) -> Tensor:
        neighbor_count = min(_MAX_NEIGHBOR_COUNT, len(features) // 4)
        return torch.cdist(features, features).kthvalue(neighbor_count + 1, 1).values

    distances = torch.cdist(generated_features, real_features)
    in_real_ball = distances < compute_radii(real_features)
    in_generated_ball = distances < compute_radii(generated_features)[:, None]
    precision, recall, coverage = (
        float(hits.float().mean())
        for hits in (in_real_ball.any(1), in_generated_ball.any(0), in_real_ball.any(0))
    )
    return precision, recall, coverage
