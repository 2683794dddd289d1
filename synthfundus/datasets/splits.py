"""Stratified group splitting, which keeps each patient's images in one split."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from ..runtime.grades import MAX_CLASS_COUNT

DEFAULT_SPLIT_FRACTIONS = {"train": 0.8, "validation": 0.1, "test": 0.1}


def split_groups[Group: Hashable](
    grades_by_group: Mapping[Group, Sequence[int]], fractions: Mapping[str, float], seed: int = 0
) -> dict[Group, str]:
    """Assign whole groups to splits, stratified by grade.

    Groups with the rarest grades are assigned first, each to the split with the largest deficit of
    that grade, so a grade with a single patient goes to the largest split.

    Args:
        grades_by_group: The grades of each group's images, with -1 for an ungraded image.
        fractions: The target fraction of each grade in each split.
        seed: The seed that orders equally rare groups.

    Returns:
        The name of each group's split.
    """
    class_count = MAX_CLASS_COUNT + 1  # The last class counts the ungraded images.
    counts = {
        group: np.bincount(np.mod(grades, class_count), minlength=class_count)
        for group, grades in grades_by_group.items()
    }
    totals = sum(counts.values(), np.zeros(class_count))
    deficits = {split: fraction * totals for split, fraction in fractions.items()}
    rarest_grades = {
        group: min(grades, key=lambda grade: (totals[grade], grade))
        for group, grades in grades_by_group.items()
    }
    groups = list(grades_by_group)
    shuffled = [groups[index] for index in np.random.default_rng(seed).permutation(len(groups))]
    splits = {}
    for group in sorted(shuffled, key=lambda group: totals[rarest_grades[group]]):
        splits[group] = max(deficits, key=lambda split: deficits[split][rarest_grades[group]])
        deficits[splits[group]] -= counts[group]
    return splits
