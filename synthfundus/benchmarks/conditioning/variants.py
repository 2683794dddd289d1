"""The ordinal paper's six variants, and a second seed of its baseline."""

from pathlib import Path
from typing import NamedTuple

from ...config.recipe import Recipe
from ...datasets.prepared import PreparedDataset
from ...model.checkpoint import read_model
from ...networks.conditioning import GradeEncoding
from ...runtime.logging import log_info
from ...tasks.trainer import train_model


class Variant(NamedTuple):
    """A grade encoding, with or without structure conditioning. `repeat` offsets the seed."""

    grade: GradeEncoding
    structure: bool
    repeat: int = 0

    @property
    def name(self) -> str:
        return self.grade + "-structure" * self.structure + "-repeat" * self.repeat

    def apply_to(self, recipe: Recipe) -> Recipe:
        """Return `recipe` with this variant's conditioning and seed."""
        overrides = {"denoiser.grade": self.grade, "denoiser.structure": self.structure}
        return recipe.with_overrides(overrides | {"seed": recipe.seed + self.repeat})


# The first has every component, and the others reuse those that precede the denoiser.
VARIANTS = (
    Variant("equidistant", True),
    Variant("equidistant", False),
    Variant("learned", False),
    Variant("learned", True),
    Variant("one_hot", False),
    Variant("one_hot", False, repeat=1),
    Variant("one_hot", True),
)


def train_variants(
    recipe: Recipe, dataset: PreparedDataset, directory: Path
) -> dict[Variant, Path]:
    """Train every variant for as many steps as the first fits into the time budget."""
    paths = {variant: directory / variant.name for variant in VARIANTS}
    shared_directory = None
    for number, (variant, path) in enumerate(paths.items(), 1):
        log_info(f"Variant {number} of {len(paths)}: {variant.name}")
        train_model(variant.apply_to(recipe), dataset, path, shared_directory=shared_directory)
        if shared_directory is None:
            shared_directory, (recipe, _) = path, read_model(path)
    return paths
