from dataclasses import replace

import pytest
import torch

from synthfundus.model.acquisition_distribution import AcquisitionMixture, fit_acquisition_mixture
from synthfundus.transforms.acquisition import AcquisitionParameters

CIRCULAR, CUT, RARE = [1, 1, 1, 1], [1, 1, 0.83, 0.83], [1, 1, 0.7, 0.72]


def build_rows(count):
    """Two cameras of different colour, aperture and disc position, and one rare aperture."""
    torch.manual_seed(0)
    is_cut = torch.arange(count) % 4 == 0
    apertures = torch.tensor([CIRCULAR, CUT], dtype=torch.float64)[is_cut.long()]
    apertures[is_cut, 3] += torch.randint(-1, 2, (int(is_cut.sum()),)) / 100
    apertures[1:4] = torch.tensor(RARE)
    colors = torch.tensor([[0.7, 0.35, 0.2], [0.4, 0.25, 0.05]])[is_cut.long()]
    discs = torch.tensor([[0.7, 0], [0.1, 0]])[is_cut.long()] + 0.03 * torch.randn(count, 2)
    clarity = -2 - torch.rand(count, 1).square()
    sharpness = 0.5 * clarity + 1 + 0.1 * torch.randn(count, 1)
    colors = colors + 0.03 * torch.randn(count, 3)
    return AcquisitionParameters(colors, clarity, apertures, discs, sharpness)


@pytest.fixture(scope="module")
def mixture():
    return fit_acquisition_mixture(build_rows(1200))


def test_samples_follow_the_fitted_rows(mixture):
    rows, samples = build_rows(1200), mixture.sample(range(3000))
    expected, actual = (
        torch.cat([x.mean_colors, x.clarity, x.sharpness], 1) for x in (rows, samples)
    )
    assert torch.allclose(actual.mean(0), expected.mean(0), atol=0.02)
    assert torch.allclose(actual.T.corrcoef(), expected.T.corrcoef(), atol=0.1)
    disc_x = samples.disc_positions[:, 0]
    assert (disc_x > 0).float().mean() == pytest.approx(0.5, abs=0.03)
    assert ((disc_x.abs() - 0.4).abs() < 0.1).float().mean() < 0.01  # Between the two modes.


def test_only_common_apertures_are_sampled_with_their_own_colors(mixture):
    samples = mixture.sample(range(2000))
    circular, cut = samples.apertures.unique(dim=0).flip(0).tolist()
    assert circular == CIRCULAR and cut == pytest.approx(CUT, abs=0.011)
    is_cut = samples.apertures[:, 2] < 1
    assert is_cut.float().mean() == pytest.approx(0.25, abs=0.03)
    assert samples.mean_colors[is_cut, 0].mean() == pytest.approx(0.4, abs=0.02)


@pytest.mark.parametrize("fraction", [0.6, 0.05])
def test_clearest_fraction_truncates_clarity(mixture, fraction):
    threshold = mixture.sample(range(4000)).clarity.quantile(1 - fraction).item()
    assert mixture.sample(range(500), fraction).clarity.min() == pytest.approx(threshold, abs=0.03)


def test_row_depends_only_on_its_seed_and_survives_storage(mixture):
    batch = mixture.sample([7, 2**60, 9], 0.5)[1:2].to_tensors()
    single = AcquisitionMixture.from_tensors(mixture.to_tensors()).sample([2**60], 0.5)
    assert all(torch.equal(batch[name], column) for name, column in single.to_tensors().items())


def test_identical_rows_without_sharpness_get_the_variance_floor():
    rows = replace(build_rows(8), sharpness=None)[torch.zeros(2, dtype=torch.long)]
    samples = fit_acquisition_mixture(rows).sample(range(200))
    assert samples.sharpness is None
    assert samples.mean_colors.std(0).min() > 0.01
    assert torch.allclose(samples.apertures[0], rows.apertures[0])
