import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import cohen_kappa_score

from synthfundus.metrics.ordinal import compute_balanced_qwk


@given(st.lists(st.floats(-1, 5), min_size=10, max_size=10), st.integers(0, 6))
def test_balanced_qwk_matches_scikit_learn_and_ignores_class_frequency(scores, repeat_count):
    grades, scores = np.arange(10) // 2, np.array(scores)
    predictions = np.digitize(scores + 0.5, [1, 2, 3, 4])
    expected = cohen_kappa_score(grades, predictions, weights="quadratic", labels=range(5))
    rows = np.r_[np.arange(10), [0, 1] * repeat_count].astype(int)
    assert compute_balanced_qwk(grades[rows], scores[rows], 5) == pytest.approx(expected, abs=1e-9)


def test_qwk_of_single_grade_is_undefined():
    assert compute_balanced_qwk(np.zeros(5, int), np.zeros(5), 5) is None
