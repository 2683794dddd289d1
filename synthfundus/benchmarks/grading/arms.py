"""The arms of the grading benchmark, which differ only in their sampling weights."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...datasets.fundus_dataset import compute_balanced_weights
from ...datasets.mixing import (
    DEFAULT_SYNTHETIC_FRACTION,
    compute_mixture_weights,
    find_missing_grades,
)
from ...storage.checksums import compute_fingerprint
from .pools import OTHER_REAL, REAL, SYNTHETIC

# The sampling weight of each image, by pool name.
Mixture = dict[str, Tensor]


class Arm(NamedTuple):
    """One training condition.

    Attributes:
        name: Its row label in the results.
        kind: The pool that it adds to the real images, or `REAL` for none.
        phases: Mixtures that train in sequence, for equal numbers of steps.
    """

    name: str
    kind: str
    phases: list[Mixture]

    @property
    def fingerprint(self) -> str:
        """Equal for arms with the same sampling probabilities, which can share their runs."""
        probabilities = []
        for mixture in self.phases:
            weights = torch.cat([*mixture.values()])
            probabilities.append(
                [*mixture, *(f"{x:.3e}" for x in (weights / weights.sum()).tolist())]
            )
        return compute_fingerprint(probabilities)


def plan_arms(grades: Mapping[str, Tensor], ratios: Sequence[float]) -> list[Arm]:
    """Return every arm, given each pool's (images,) grades and the added images per real one."""
    balanced = {name: compute_balanced_weights(labels) for name, labels in grades.items()}
    balanced = {name: weights / weights.sum() for name, weights in balanced.items()}
    real, synthetic = {REAL: balanced[REAL]}, {SYNTHETIC: balanced[SYNTHETIC]}
    uniform = {REAL: torch.ones(len(grades[REAL]))}

    def build_ratio_arms(pool: str) -> list[Arm]:
        return [
            Arm(f"real + {pool} 1:{ratio:g}", pool, [real | {pool: ratio * balanced[pool]}])
            for ratio in ratios
        ]

    arms = [Arm("real", REAL, [uniform]), Arm("real, balanced", REAL, [real])]
    arms += build_ratio_arms(SYNTHETIC)
    if not find_missing_grades(grades[REAL], grades[SYNTHETIC]):
        top_up = compute_mixture_weights(
            grades[REAL], grades[SYNTHETIC], DEFAULT_SYNTHETIC_FRACTION
        )
        arms.append(
            Arm("real + synthetic top-up", SYNTHETIC, [{REAL: top_up[0], SYNTHETIC: top_up[1]}])
        )
    arms.append(Arm("synthetic only", SYNTHETIC, [synthetic]))
    arms.append(Arm("synthetic, then real", SYNTHETIC, [synthetic, real]))
    return arms + (build_ratio_arms(OTHER_REAL) if OTHER_REAL in grades else [])
