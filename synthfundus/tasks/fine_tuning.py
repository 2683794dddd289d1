"""`train --from`: the base model, and the recipe that fine-tunes it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from ..config.components import DenoiserConfig
from ..config.recipe import Recipe
from ..datasets.prepared import PreparedDataset
from ..model.checkpoint import read_model
from ..runtime.errors import UserError
from ..runtime.logging import log_info
from ..storage.manifests import ModelManifest
from .registry import list_specs
from .spec import ComponentSpec

DEFAULT_MINUTES = 15
_WARMUP_STEPS = 10


@dataclass(frozen=True)
class BaseCheckpoint:
    """A complete model whose weights initialize a fine-tuning run.

    If `keeps_grader`, the run copies the grader, which model-labels the ungraded photographs.
    """

    path: Path
    recipe: Recipe
    manifest: ModelManifest
    keeps_grader: bool = False

    @classmethod
    def open(cls, path: Path) -> Self:
        """Read and verify the model at `path`."""
        return cls(path, *read_model(path))

    def build_fine_tuning_recipe(self) -> Recipe:
        """Return the base recipe with each component's fine-tuning schedule and a time budget."""
        recipe = self.recipe.with_time_budget(DEFAULT_MINUTES)
        if self.manifest.parents:  # Its schedules are fine-tuning schedules already.
            return recipe
        overrides: dict[str, object] = {"name": f"{recipe.name[:32]}-adapted"}
        # A supersampled view costs four plain ones, which a short budget cannot afford.
        overrides["denoiser.supersample"] = False
        for spec in list_specs(recipe):
            if policy := spec.fine_tuning_schedule:
                schedule = recipe.get_component(spec.name).schedule
                overrides[f"{spec.name}.schedule"] = {
                    "share": policy.share,
                    "learning_rate": round(policy.lr_scale * schedule.learning_rate, 8),
                    "batch_size": min(schedule.batch_size, policy.max_batch_size),
                    "most_epochs": policy.max_epochs,
                    "warmup_steps": _WARMUP_STEPS,
                }
        return recipe.with_overrides(overrides)

    def check_compatible(self, recipe: Recipe) -> None:
        """Raise `UserError` if `recipe` changes a setting that the base weights depend on."""
        base_settings = _describe_architecture(self.recipe)
        for key, value in _describe_architecture(recipe).items():
            if base_settings.get(key) != value:
                raise UserError(
                    f"Fine-tuning cannot change {key}; remove that --set, or remove --from."
                )

    def select_grader_policy(self, recipe: Recipe, dataset: PreparedDataset) -> Self:
        """Return a copy that keeps its grader if `dataset` has too few labels to retrain it."""
        if not recipe.is_graded or recipe.classes != self.recipe.classes:
            return self
        if dataset.can_train_grader(recipe.validation_fraction):
            return self
        log_info(
            "The labels are too few to retrain the grader on every grade, so the base model's "
            "grader is kept, and labels any photographs without a grade."
        )
        return replace(self, keeps_grader=True)

    def check_classes(self, recipe: Recipe, dataset: PreparedDataset) -> None:
        """Raise `UserError` if the base weights cannot be fine-tuned to `recipe`'s label scale."""
        sections = (recipe.get_component(name) for name in recipe.component_names)
        # The other encodings have weights for each grade.
        if any(isinstance(x, DenoiserConfig) and x.grade != "equidistant" for x in sections):
            self.recipe.classes.check_matches(recipe.classes, dataset.path)


def list_trained_specs(recipe: Recipe, base: BaseCheckpoint | None) -> list[ComponentSpec]:
    """Return the specs of the components that a run trains, rather than copies."""
    if base is None:
        is_copied = recipe.lesion_segmenter is not None and recipe.lesion_segmenter.from_starter
        return [x for x in list_specs(recipe) if not (is_copied and x.name == "lesion_segmenter")]
    specs = [spec for spec in list_specs(recipe) if spec.retrain_on_fine_tuning]
    return [spec for spec in specs if not (spec.name == "grader" and base.keeps_grader)]


def check_dataset(recipe: Recipe, dataset: PreparedDataset, base: BaseCheckpoint | None) -> None:
    """Raise `UserError` unless `dataset` suffices for the components that the run trains."""
    needs_every_grade = recipe.is_graded and not (base and base.keeps_grader)
    dataset.check_trainable(recipe.size, recipe.validation_fraction, needs_every_grade)


def _describe_architecture(recipe: Recipe) -> dict[str, object]:
    settings: dict[str, object] = {
        "size": recipe.size,
        "form": recipe.form,
        "grader": recipe.is_graded,
        "autoencoder": recipe.autoencoder is not None,
        "pairs": (recipe.pairs.route, recipe.pairs.size) if recipe.pairs else None,
        # Removing these would change the channel counts of networks that remain.
        "mask_autoencoder": "mask_autoencoder" in recipe.component_names,
        "lesion_segmenter": recipe.has_lesions,
    }
    if "upscaler" in recipe.component_names:
        settings["mask_upscaler"] = recipe.mask_upscaler is not None
    for spec in list_specs(recipe):
        section = recipe.get_component(spec.name).model_dump(include={*spec.architecture_keys})
        settings |= {f"{spec.name}.{key}": value for key, value in section.items()}
    return settings
