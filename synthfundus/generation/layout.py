"""The splits and columns of a set."""

from collections.abc import Iterable
from typing import NamedTuple

from datasets import Features, Image, Value

from ..runtime.grades import LabelScale
from ..storage.shards import build_features


class SetLayout(NamedTuple):
    """The row count of each split, and whether rows have masks and a grade of `classes`."""

    splits: dict[str, int]
    paired: bool
    graded: bool
    classes: LabelScale
    lesion_masks: bool = False

    @property
    def grade_count(self) -> int:
        """The length of per-grade counts. A set without grades has one total."""
        return len(self.classes) if self.graded else 1

    def build_features(
        self, score_columns: Iterable[str], has_seeds: bool, has_laterality: bool
    ) -> Features:
        """Return the shards' schema. Images from another generator have no seeds."""
        columns = {"lesion_mask": Image()} if self.lesion_masks else {}
        columns |= {"severity": Value("float64")} if self.graded else {}
        columns |= {"seed": Value("int64")} if has_seeds else {}
        columns |= {"laterality": Value("string")} if has_laterality else {}
        columns |= {column: Value("float32") for column in score_columns}
        return build_features(columns, self.paired, self.classes if self.graded else None)
