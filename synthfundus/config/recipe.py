"""The recipe: every setting of a model's architecture, training, sampling and filters."""

import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, pairwise, starmap
from typing import Annotated, overload

import yaml
from pydantic import Field, JsonValue, PositiveFloat, PositiveInt, ValidationError

from ..diffusion.sampling import SamplingConfig
from ..runtime.base_config import BaseConfig
from ..runtime.device import Precision
from ..runtime.errors import UserError
from ..runtime.grades import ICDR, LabelScale
from ..transforms.batch import LESION_CHANNEL_COUNT
from ..transforms.normalization import NormalizationName
from .components import (
    AutoencoderConfig,
    ComponentConfig,
    CriticConfig,
    DenoiserConfig,
    DiscFinderConfig,
    DiscriminatorConfig,
    GraderConfig,
    ImageAutoencoderConfig,
    ImageDenoiserConfig,
    LesionSegmenterConfig,
    SegmenterConfig,
    StructureConfig,
    StudentConfig,
    UpscalerConfig,
)
from .overrides import Overrides, apply_overrides
from .sections import EditingConfig, FilterConfig, PairsConfig, SamplerRecord
from .validation import make_missing_key_error, make_validation_error

# The pixel channels of a pair: RGB, then the vessel mask.
_IMAGE_CHANNELS, _MASK_CHANNELS, _PAIR_CHANNELS = range(3), range(3, 4), range(4)


@dataclass(frozen=True)
class Component:
    """Marks a `Recipe` field as the section of a trained network.

    Attributes:
        pairs_only: Whether only a model of image and mask pairs has the component.
        used_if: A further condition for training it.
        required_if: When a recipe that uses the component must not set its section to null.
    """

    pairs_only: bool = False
    used_if: Callable[["Recipe"], bool] = lambda recipe: True
    required_if: Callable[["Recipe"], bool] = lambda recipe: False

    def applies_to(self, recipe: "Recipe") -> bool:
        """Return whether `recipe` trains this component, provided that it has the section."""
        return (recipe.pairs is not None or not self.pairs_only) and self.used_if(recipe)


def _required_when(used_if: Callable[["Recipe"], bool], pairs_only: bool = False) -> Component:
    return Component(pairs_only, used_if, required_if=lambda recipe: True)


_PAIRS_ONLY = Component(pairs_only=True)


class Recipe(BaseConfig):
    """An immutable model configuration. Build one with `load_recipe` or `parse_recipe`."""

    name: str = Field(pattern=r"^[\w.-]{1,40}$")
    """Prefix of the model directory's name."""
    size: int = Field(ge=32, le=2048)
    """Resolution at which images are generated, in pixels."""
    minutes: PositiveFloat
    """Time budget for the components whose schedule sets neither `steps` nor `epochs`."""
    seed: int = 0
    """Training seed."""
    precision: Precision = "auto"
    """`auto` uses bf16 where the device supports it natively, and otherwise fp32."""
    pretrained: bool
    """Whether to download timm weights for the backbones and the perceptual loss."""
    batch_size: PositiveInt
    """Inference batch size."""
    form: NormalizationName = "flat"
    """Input normalization: `flat` removes color and illumination, `raw` only scales to [-1, 1]."""
    match_sharpness: bool = True
    """With `form: flat`, whether to rescale fine detail, which strong guidance blurs."""
    clearest: float = Field(default=1, gt=0, le=1)
    """Fraction of the training images, least hazy first, whose appearance plain images get."""
    device_noise: bool = False
    """Whether the device computes each seed's noise. If false, NumPy does, with other values."""
    classes: LabelScale = ICDR
    """Class names in grade order. `train` takes them from the prepared data."""
    validation_fraction: float | None = Field(default=None, gt=0, lt=1)
    """If set, training and validation patients are pooled, and this fraction is held out."""
    pairs: PairsConfig | None = None
    """Generation of vessel masks. It applies only to data that has masks."""
    sampling: SamplingConfig
    """The teacher's sampler, which the student is distilled from."""
    editing: EditingConfig = EditingConfig()
    """The sampler of `counterfactual`."""
    filters: FilterConfig
    """Calibration of the image filters."""

    # The components, in training order. The denoiser is late so that it gets all remaining time.
    segmenter: Annotated[
        SegmenterConfig | None, _required_when(lambda _: True, pairs_only=True)
    ] = None
    """The vessel segmenter of a model of pairs."""
    lesion_segmenter: Annotated[LesionSegmenterConfig | None, Component()] = None
    """The lesion segmenter, trained if the data has lesion masks, which are then generated."""
    disc_finder: Annotated[
        DiscFinderConfig | None,
        _required_when(lambda recipe: recipe.get_pairs().filters.disc is not None, pairs_only=True),
    ] = None
    """The optic disc detector, trained if `pairs.filters.disc` is set."""
    upscaler: Annotated[
        UpscalerConfig | None,
        Component(pairs_only=True, required_if=lambda recipe: recipe.mask_upscaler is not None),
    ] = None
    """Super-resolution of the image, and of the mask too if there is no `mask_upscaler`."""
    mask_upscaler: Annotated[UpscalerConfig | None, _PAIRS_ONLY] = None
    """Separate super-resolution of the mask."""
    mask_autoencoder: Annotated[AutoencoderConfig | None, _PAIRS_ONLY] = None
    """The mask autoencoder. With `null`, masks are generated in pixel space."""
    lesion_autoencoder: Annotated[
        AutoencoderConfig | None, _required_when(lambda recipe: recipe.has_lesions)
    ] = None
    """The autoencoder of lesion masks, trained if there is a `lesion_segmenter`."""
    autoencoder: Annotated[ImageAutoencoderConfig | None, Component()]
    """The image autoencoder. With `null`, images are generated in pixel space."""
    grader: Annotated[GraderConfig | None, Component()]
    """The grade classifier. With `null`, the model is not conditioned on grades."""
    structure: Annotated[
        StructureConfig | None, _required_when(lambda recipe: recipe.denoiser.structure)
    ] = None
    """The structure encoder, trained if `denoiser.structure` is true."""
    mask_denoiser: Annotated[
        DenoiserConfig | None, _required_when(lambda recipe: recipe.is_cascade, pairs_only=True)
    ] = None
    """The mask generator, trained if `pairs.route` is `cascade`."""
    denoiser: Annotated[ImageDenoiserConfig, Component()]
    """The image generator."""
    student: Annotated[
        StudentConfig | None,
        Component(
            used_if=lambda recipe: recipe.denoiser.objective == "flow" and not recipe.is_cascade
        ),
    ] = None
    """The distilled sampler; not for DDPM or a cascade. With `null`, the teacher samples."""
    discriminator: Annotated[
        DiscriminatorConfig | None, _required_when(lambda recipe: recipe.is_graded)
    ]
    """The realism filter's classifier, trained if there is a `grader`."""
    image_critic: Annotated[CriticConfig | None, _PAIRS_ONLY] = None
    """A patch discriminator that filters the images of pairs."""
    mask_critic: Annotated[CriticConfig | None, _PAIRS_ONLY] = None
    """A patch discriminator that filters the masks of pairs."""

    @property
    def component_names(self) -> list[str]:
        """The components that this recipe trains, in training order."""
        sections = dict(self)
        return [
            name
            for name, component in _COMPONENTS.items()
            if sections[name] is not None and component.applies_to(self)
        ]

    @property
    def is_graded(self) -> bool:
        """Whether the denoiser is conditioned on grades, which requires a `grader`."""
        return self.grader is not None

    @property
    def has_lesions(self) -> bool:
        """Whether the denoiser generates lesion masks jointly with the images."""
        return self.lesion_segmenter is not None

    @property
    def codec_component_names(self) -> list[str]:
        """The autoencoders whose latents are concatenated, in order. A section may be null."""
        mask_names = ["mask_autoencoder"] if self.pairs else []
        return ["autoencoder", *mask_names, *(["lesion_autoencoder"] if self.has_lesions else [])]

    @property
    def latent_spans(self) -> dict[str, slice]:
        """The latent channels of each of `codec_component_names`."""
        names = self.codec_component_names
        boundaries = accumulate(map(self.get_latent_channel_count, names), initial=0)
        return dict(zip(names, starmap(slice, pairwise(boundaries)), strict=True))

    @property
    def can_inpaint(self) -> bool:
        """Whether the denoiser is trained to complete given masks and image regions."""
        return self.denoiser.inpainting_probability > 0 and not self.is_cascade

    @property
    def is_cascade(self) -> bool:
        """Whether a mask denoiser runs first, and its output conditions the image denoiser."""
        return self.pairs is not None and self.pairs.route == "cascade"

    @property
    def student_step_count(self) -> int:
        """The student's sampling steps, or 0 if the teacher samples the images."""
        if self.student is None or "student" not in self.component_names:
            return 0
        step_count = self.student.pair_passes if self.pairs else self.student.passes
        return min(step_count, self.sampling.steps)

    @property
    def total_minutes(self) -> float:
        """The time budget, including the minutes that `pairs` and `student` add."""
        sections = self.pairs, self.student if self.student_step_count else None
        return self.minutes + sum(section.minutes for section in sections if section)

    @property
    def latent_factor(self) -> int:
        """The ratio of image resolution to latent resolution."""
        return self.autoencoder.shape.downsampling_factor if self.autoencoder else 1

    @property
    def budgeted_keys(self) -> list[str]:
        """The keys of the counts that the time budget determines when they are None."""
        keys = [
            f"{name}.{key}"
            for name in self.component_names
            for key in self.get_component(name).list_budgeted_keys()
        ]
        # Both denoisers of a cascade train on one latent cache.
        return [*keys, "denoiser.cached_views"] if self.denoiser.cache_latents else keys

    @property
    def uses_time_budget(self) -> bool:
        """Whether any count is left for the time budget to determine."""
        content = self.model_dump()
        for key in self.budgeted_keys:
            *section_names, count_name = key.split(".")
            section = reduce(operator.getitem, section_names, content)
            if section[count_name] is None and not section.get("epochs"):
                return True
        return False

    @overload
    def get_component(self, name: str) -> ComponentConfig: ...
    @overload
    def get_component[Config: ComponentConfig](self, name: str, schema: type[Config]) -> Config: ...
    def get_component(
        self, name: str, schema: type[ComponentConfig] = ComponentConfig
    ) -> ComponentConfig:
        """Return the section of component `name`, which must be present and of type `schema`."""
        section = dict(self)[name]
        assert isinstance(section, schema), f"Recipe section {name} is not a {schema.__name__}."
        return section

    def get_pairs(self) -> PairsConfig:
        """Return the `pairs` section, which must be present."""
        assert self.pairs is not None
        return self.pairs

    def get_pixel_channels(self, name: str) -> range:
        """Return the channels (RGB, vessel mask, lesion masks) that component `name` works on."""
        if name.startswith("lesion_"):
            start = len(_PAIR_CHANNELS if self.pairs else _IMAGE_CHANNELS)
            return range(start, start + LESION_CHANNEL_COUNT)
        if name.startswith("mask_"):
            return _MASK_CHANNELS
        is_joint_upscaler = name == "upscaler" and self.mask_upscaler is None
        return _PAIR_CHANNELS if is_joint_upscaler else _IMAGE_CHANNELS

    def get_latent_channel_count(self, name: str) -> int:
        """Return the latent channels of an autoencoder or denoiser. Mask channels come last."""
        if name.endswith("autoencoder"):
            config = dict(self)[name]
            return config.shape.latent_channels if config else len(self.get_pixel_channels(name))
        if self.is_cascade:
            return self.get_latent_channel_count(name.replace("denoiser", "autoencoder"))
        counts = map(self.get_latent_channel_count, self.codec_component_names)
        return sum(counts) if name == "denoiser" else 0

    def dump_effective(self) -> dict[str, JsonValue]:
        """Return the recipe as JSON, without the sections of components that it does not train."""
        return self.model_dump(mode="json", exclude={*_COMPONENTS} - {*self.component_names})

    def to_yaml(self) -> str:
        """Serialize every key, so that a later change of a default cannot alter a stored model."""
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False)

    def with_overrides(self, overrides: Overrides) -> "Recipe":
        """Return a copy with `overrides` applied, by dotted key such as `sampling.steps`.

        Raises:
            UserError: A key is unknown, or the result is invalid.
        """
        return parse_recipe(apply_overrides(self.model_dump(mode="json"), overrides))

    def with_options(self, options: Overrides) -> "Recipe":
        """Like `with_overrides`, for command options, of which None means omitted.

        Each option is named after its key's last segment, as `--steps` is for `sampling.steps`.
        """
        overrides = {key: value for key, value in options.items() if value is not None}
        return parse_recipe(apply_overrides(self.model_dump(mode="json"), overrides), overrides)

    def without_pairs(self) -> "Recipe":
        """Return a copy without `pairs` and the components that only pairs need."""
        names = [name for name, component in _COMPONENTS.items() if component.pairs_only]
        return self.with_overrides(dict.fromkeys(["pairs", *names]))

    def without_lesions(self) -> "Recipe":
        """Return a copy without the components that only lesion masks need."""
        return self.with_overrides({"lesion_segmenter": None, "lesion_autoencoder": None})

    def without_masks(self) -> "Recipe":
        """Return a copy that generates images alone."""
        return self.without_pairs().without_lesions()

    def with_time_budget(self, minutes: float) -> "Recipe":
        """Return a copy in which a total budget of `minutes` determines all counts."""
        epoch_keys = [f"{name}.schedule.epochs" for name in self.component_names]
        extra_minutes = {f"{name}.minutes": 0 for name in ("pairs", "student") if dict(self)[name]}
        return self.with_overrides(
            {"minutes": minutes} | extra_minutes | dict.fromkeys([*self.budgeted_keys, *epoch_keys])
        )

    def with_sampling(
        self, slow: bool = False, steps: int | None = None, guidance: float | None = None
    ) -> "Recipe":
        """Return a copy with a command's sampling options.

        Any option selects the teacher, because the student is distilled for one fixed setting.
        """
        recipe = self.with_options({"sampling.steps": steps, "sampling.guidance": guidance})
        use_student = not slow and steps is None and guidance is None
        return recipe if use_student else recipe.with_overrides({"student": None})

    def describe_sampler(self) -> SamplerRecord:
        """Return the sampling settings, as sets and reports record them."""
        return SamplerRecord(**dict(self.sampling), passes=self.student_step_count or None)

    def check_severities(self, severities: Iterable[float]) -> None:
        """Raise `UserError` unless the model can be conditioned on all `severities`."""
        if not self.is_graded:
            raise UserError(
                f"This {self.name} model is not conditioned on grades; train one on graded "
                "photographs with the cpu or gpu recipe."
            )
        fractional = next((severity for severity in severities if severity % 1), None)
        if fractional is not None and self.denoiser.grade == "one_hot":
            raise UserError(
                f"A one-hot model cannot generate the fractional stage {fractional:g}; ask for "
                "whole grades, or train with --set denoiser.grade=equidistant."
            )


_COMPONENTS = {
    name: marker
    for name, field in Recipe.model_fields.items()
    for marker in field.metadata
    if isinstance(marker, Component)
}
COMPONENT_NAMES = tuple(_COMPONENTS)


def parse_recipe(content: Mapping[str, object], option_keys: Collection[str] = ()) -> Recipe:
    """Validate each key of `content`, and then the constraints between keys.

    Raises:
        UserError: The recipe is invalid. The message names the key, or its command option if
            the key is in `option_keys`.
    """
    try:
        recipe = Recipe.model_validate(content)
    except ValidationError as failure:
        raise make_validation_error(failure, Recipe, option_keys) from None
    for name, component in _COMPONENTS.items():
        is_required = component.applies_to(recipe) and component.required_if(recipe)
        if is_required and dict(recipe)[name] is None:
            raise make_missing_key_error(name)
    # In reverse, because the denoiser's constraint on `size` is the strictest.
    for name in reversed(recipe.component_names):
        _check_component(recipe, name)
    return recipe


def _check_component(recipe: Recipe, name: str) -> None:
    config, solver = recipe.get_component(name), recipe.sampling.solver
    for key, value, divisor in config.iter_constraints(name, recipe.size, recipe.latent_factor):
        if value % divisor:
            raise UserError(f"The recipe's {key} cannot be {value}; use a multiple of {divisor}.")
    if (
        isinstance(config, DenoiserConfig)
        and config.objective == "flow"
        and solver in ("ddim", "ddpm")
    ):
        raise UserError(
            f"{solver.upper()} does not solve flow matching; set sampling.solver to unipc or dpm++."
        )
