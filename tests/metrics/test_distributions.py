import pytest
import torch
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.kid import KernelInceptionDistance

from synthfundus.metrics.distributions import (
    compute_fid,
    compute_kid,
    compute_precision_recall_coverage,
)


class IdentityExtractor(torch.nn.Identity):
    num_features = 48


def compute_reference(metric, generated, real):
    metric.update(generated.double(), real=False)
    metric.update(real.double(), real=True)
    return metric.compute()


@pytest.mark.parametrize("count", [20, 48, 500])
def test_fid_and_kid_match_torchmetrics(count):
    torch.manual_seed(count)
    samples = [
        (torch.randn(count, 48) @ torch.randn(48, 48) / 7 + shift).relu() for shift in (0.2, 0.5)
    ]
    fid = compute_reference(FrechetInceptionDistance(IdentityExtractor()), *samples)
    kid_metric = KernelInceptionDistance(IdentityExtractor(), subsets=2, subset_size=count)
    kid, _ = compute_reference(kid_metric, *samples)
    assert compute_fid(*samples) == pytest.approx(float(fid), rel=1e-5)
    assert compute_kid(*samples) == pytest.approx(float(kid), rel=1e-5)


def test_outliers_lower_precision_and_mode_dropping_lowers_recall_and_coverage():
    torch.manual_seed(0)
    left, right, outliers = (torch.randn(400, 2) + center for center in (-20, 20, 100))
    real, generated = torch.cat([left[:200], right[:200]]), torch.cat([left[200:], right[200:]])
    assert min(compute_precision_recall_coverage(generated, real)) > 0.9
    assert compute_precision_recall_coverage(left[200:], real) == pytest.approx(
        (1, 0.5, 0.5), abs=0.06
    )
    generated = torch.cat([generated, outliers])
    assert compute_precision_recall_coverage(generated, real) == pytest.approx(
        (0.5, 1, 1), abs=0.06
    )
