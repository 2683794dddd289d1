"""Guidance methods. Each combines predictors into a new predictor."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .objectives import Objective

# (noisy batch, time from 0 to 1) -> the objective's prediction
Predictor = Callable[[Tensor, float], Tensor]
_WeightedPredictors = Sequence[tuple[Predictor, float]]


def build_guided_predictor(
    unconditional: Predictor,
    conditionals: _WeightedPredictors,
    interval: tuple[float, float] = (0, 1),
    channel_count: int | None = None,
) -> Predictor:
    """Build classifier-free guidance: unconditional + Σ weight × (conditional − unconditional).

    Args:
        unconditional: The predictor without the conditions.
        conditionals: Each conditional predictor with its guidance weight.
        interval: The times at which guidance applies (Kynkäänniemi et al., 2024). Elsewhere the
            first conditional predictor is used alone.
        channel_count: If given, only this many leading channels are guided.
    """
    (primary, primary_weight), *secondary_terms = conditionals
    unconditional_term = unconditional, 1 - sum(weight for _, weight in conditionals)

    def predict(noisy: Tensor, time: float) -> Tensor:
        if not interval[0] <= time <= interval[1]:
            return primary(noisy, time)
        if channel_count is None:
            return _sum_predictions([unconditional_term, *conditionals], noisy, time)
        unguided = primary(noisy, time)
        terms = [unconditional_term, (lambda *_: unguided, primary_weight), *secondary_terms]
        guided = _sum_predictions(terms, noisy, time)
        return torch.cat([guided[:, :channel_count], unguided[:, channel_count:]], 1)

    return predict


def _sum_predictions(terms: _WeightedPredictors, noisy: Tensor, time: float) -> Tensor:
    first, *others = (weight * predict(noisy, time) for predict, weight in terms if weight)
    return sum(others, first)


def build_editing_predictor(
    target: Predictor,
    source: Predictor | None,
    objective: Objective,
    endpoints: tuple[Tensor, Tensor],
    start_time: float,
) -> Predictor:
    """Build a predictor that edits a real sample.

    Args:
        target: The predictor for the requested condition, followed from `start_time` to 0.
        source: The predictor for the sample's own condition. Its error on the real trajectory is
            subtracted at each step, as in FlowEdit (Kulikov et al., 2025), so only what differs
            between the conditions changes. None gives SDEdit (Meng et al., 2022).
        objective: The objective of both predictors.
        endpoints: The clean sample and the noise, which define the real trajectory.
        start_time: Above this time the real trajectory is followed.
    """

    def predict(noisy: Tensor, time: float) -> Tensor:
        times = noisy.new_full(noisy.shape[:1], time)
        real_state, true_prediction = objective.add_noise(*endpoints, times)
        if time > start_time:
            return true_prediction
        if source is None:
            return target(noisy, time)
        return target(noisy, time) + true_prediction - source(real_state, time)

    return predict
