"""Detection of overrides that would have no effect on a run, so that they can be rejected."""

from collections.abc import Collection, Iterator, Mapping

from ..runtime.errors import UserError
from .components import (
    ComponentConfig,
    DenoiserConfig,
    ImageAutoencoderConfig,
    ImageDenoiserConfig,
    UpscalerConfig,
)
from .overrides import Overrides
from .recipe import COMPONENT_NAMES, Recipe

# Whether some keys have an effect, those keys, and the reason if they have none.
type _Rule = tuple[object, Collection[str], str]


def check_overrides_have_effect(
    overrides: Overrides, *recipes: Recipe, frozen_names: Collection[str] = ()
) -> None:
    """Raise `UserError` for an override that changes nothing in any of `recipes`.

    Args:
        overrides: The values of `--set`. A null value is always accepted: it disables something.
        *recipes: The recipes that the run trains, after overrides and adaptation to the data.
        frozen_names: The components that fine-tuning copies instead of training.
    """
    unused_keys = [dict(_iter_unused_keys(recipe, frozen_names)) for recipe in recipes]
    for key in _iter_leaf_keys(overrides):
        reasons = [
            next((unused[prefix] for prefix in unused if _is_within(key, prefix)), None)
            for unused in unused_keys
        ]
        if all(reasons):
            raise _make_error(key, reasons[0])


def check_override_scope(overrides: Overrides, used_keys: Collection[str], reason: str) -> None:
    """Raise `UserError`, citing `reason`, for an override outside the sections `used_keys`."""
    for key in _iter_leaf_keys(overrides):
        if not any(_is_within(key, used_key) for used_key in used_keys):
            raise _make_error(key, reason)


def _make_error(key: str, reason: str | None) -> UserError:
    return UserError(f"--set {key} has no effect, because {reason}; remove it.")


def _is_within(key: str, section_key: str) -> bool:
    return f"{key}.".startswith(f"{section_key}.")


def _iter_leaf_keys(overrides: Overrides, prefix: str = "") -> Iterator[str]:
    for key, value in overrides.items():
        if isinstance(value, Mapping):
            yield from _iter_leaf_keys(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}"


def _iter_unused_keys(recipe: Recipe, frozen_names: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield each key or section without effect, and the reason."""
    for name in COMPONENT_NAMES:
        if name in frozen_names:
            yield name, f"fine-tuning keeps the base model's {name}"
        elif name not in recipe.component_names:
            yield name, f"this recipe trains no {name} on this data"
        else:
            for has_effect, keys, reason in _iter_component_rules(recipe, name):
                yield from ((f"{name}.{key}", reason) for key in keys if not has_effect)
    for has_effect, keys, reason in _iter_recipe_rules(recipe):
        yield from ((key, reason) for key in keys if not has_effect)


def _iter_recipe_rules(recipe: Recipe) -> Iterator[_Rule]:
    names = recipe.component_names
    denoisers = [x for x in map(recipe.get_component, names) if isinstance(x, DenoiserConfig)]
    yield recipe.pairs, ("pairs", "filters.one_disc"), "the model generates no vessel masks"
    yield (
        recipe.uses_time_budget,
        ["minutes", "pairs.minutes", "student.minutes", *(f"{x}.schedule.share" for x in names)],
        "the recipe fixes every count, unless --minutes is given",
    )
    yield (
        recipe.is_graded,
        ["editing", "sampling.guidance", "sampling.guidance_interval"]
        + [f"filters.{key}" for key in ("grade", "discriminator", "distance", "least_real")],
        "the model has no grades",
    )
    yield not recipe.pairs, ["student.passes"], "a model of pairs uses student.pair_passes"
    yield recipe.pairs, ["student.pair_passes"], "a model without masks uses student.passes"
    yield recipe.denoiser.structure, ["editing.structure_guidance"], "denoiser.structure is false"
    yield (
        any(denoiser.objective == "flow" for denoiser in denoisers),
        ["sampling.shift"],
        "it applies only to flow matching",
    )
    yield (
        any(denoiser.has_shallow_head for denoiser in denoisers),
        ["sampling.self_guidance"],
        "the denoiser has no shallow head",
    )
    yield (
        recipe.sampling.solver in ("ddim", "ddpm"),
        ["sampling.clip_sample"],
        "it applies only to the ddim and ddpm solvers",
    )


def _iter_component_rules(recipe: Recipe, name: str) -> Iterator[_Rule]:
    """Yield the rules of one section, with keys relative to it."""
    config: ComponentConfig = recipe.get_component(name)
    schedule = config.schedule
    yield (
        not schedule.steps,
        ("schedule.epochs", "schedule.fewest_steps", "schedule.most_epochs"),
        f"{name}.schedule.steps is set",
    )
    yield schedule.epochs, ["schedule.fewest_steps"], f"{name}.schedule.epochs is not set"
    yield not schedule.epochs, ["schedule.most_epochs"], f"{name}.schedule.epochs is set"
    if isinstance(config, ImageAutoencoderConfig | UpscalerConfig):
        keys = "perceptual", "perceptual_weight", "texture_weight"
        yield recipe.pretrained, keys, "the perceptual loss needs pretrained=true"
        yield config.perceptual, keys, f"{name}.perceptual is null"
        yield (
            config.perceptual_weight,
            ("perceptual", "texture_weight"),
            f"{name}.perceptual_weight is 0",
        )
    if isinstance(config, ImageAutoencoderConfig):
        yield (
            recipe.pretrained and config.perceptual_weight,
            ("adversarial_weight", "discriminator_width"),
            "the GAN loss needs the perceptual network",
        )
        yield config.adversarial_weight, ["discriminator_width"], f"{name}.adversarial_weight is 0"
    if isinstance(config, UpscalerConfig):
        yield config.discriminator, ["adversarial_weight"], f"{name}.discriminator is null"
        upscales_mask = name == "mask_upscaler" or recipe.mask_upscaler is None
        yield upscales_mask, ["mask_weight"], "it upscales no mask"
    if isinstance(config, DenoiserConfig):
        yield config.objective == "flow", ("time_mean", "time_std"), "the objective is not flow"
        yield recipe.is_graded, ("grade", "grade_dropout", "balance"), "the model has no grades"
        yield config.grade == "learned", ["margin_penalty"], f"{name}.grade is not learned"
    if isinstance(config, ImageDenoiserConfig):
        yield config.structure, ["structure_dropout"], "denoiser.structure is false"
        yield not recipe.is_cascade, ["inpainting_probability"], "pairs.route is cascade"
        yield config.cache_latents, ["cached_views"], "denoiser.cache_latents is false"
        yield (
            not config.cache_latents or (config.cached_views or 3) > 2,
            ["color_jitter", "affine_probability"],
            "the first 2 denoiser.cached_views are not augmented",
        )
    yield name == "segmenter", ["reflex_probability"], "it applies only to vessels"
    if name == "student":
        yield recipe.is_graded, ["feature_adversarial_weight"], "the model has no grader"
