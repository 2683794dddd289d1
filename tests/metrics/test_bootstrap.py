import numpy as np
import pytest

from synthfundus.metrics.bootstrap import (
    average_over_seeds,
    classify_gain,
    sample_bootstrap_weights,
    summarize_resamples,
)


def test_images_of_one_patient_are_resampled_together():
    weights = sample_bootstrap_weights([7, 7, 3, 9, 3], 50)
    assert (weights[0] == 1).all() and (weights[:, [0, 2]] == weights[:, [1, 4]]).all()
    assert (weights[:, [0, 2, 3]].sum(1) == 3).all() and len(np.unique(weights, axis=0)) > 5


@pytest.mark.parametrize(
    ("gains_by_seed", "expected"), [([0.1, 0.11, 0.09], "helps"), ([0.3, 0, 0], "no evidence")]
)
def test_verdict_accounts_for_seed_variance(gains_by_seed, expected):
    resamples = np.repeat([gains_by_seed], 1001, 0).T
    assert classify_gain(summarize_resamples(average_over_seeds(resamples))) == expected
