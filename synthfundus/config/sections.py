"""The recipe sections that describe no network: editing, filters and pairs."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from ..diffusion.sampling import SamplingConfig
from ..runtime.base_config import BaseConfig


class SamplerRecord(SamplingConfig):
    """How images were sampled, as sets and reports record it."""

    passes: int | None = Field(default=None, exclude_if=lambda passes: passes is None)
    """The student's step count. Absent if the teacher sampled the images."""


class EditingConfig(BaseConfig):
    """Counterfactual editing, which samples from a partially noised real image."""

    inpaint: bool = False
    """Whether a model of lesion masks that can inpaint edits only lesions, ignoring other keys."""
    steps: int = Field(default=16, ge=1, le=1000)
    """Solver steps."""
    guidance: float = Field(default=12.0, ge=0)
    """Guidance scale of the grade."""
    structure_guidance: float = Field(default=1.5, ge=0)
    """Guidance scale of the structure embedding."""
    guidance_interval: tuple[float, float] = (0, 1)
    """Range of times in which guidance applies."""
    start: float = Field(default=0.9, gt=0, le=1)
    """Time to which the image is noised. Values nearer 1 allow larger changes."""
    anchored: bool = True
    """Whether to subtract the model's error on the source image, so that only disease changes."""
    max_latent_change: PositiveFloat | None = 1.4
    """Maximum change of the standardized latents; unrelated eyes are about 1.4 apart."""


class FilterConfig(BaseConfig):
    """Calibration of the image filters on the validation split."""

    grade: float = Field(ge=0, lt=1)
    """False rejection rate of the grade filter."""
    discriminator: float = Field(ge=0, lt=1)
    """False rejection rate of the realism filter."""
    distance: float = Field(ge=0, lt=1)
    """False rejection rate of the feature distance filter."""
    copies: float = Field(ge=0, lt=1)
    """False rejection rate of the copy check."""
    least_real: float = Field(ge=0, lt=1)
    """Maximum fraction of generated images that the realism filter rejects."""
    one_disc: bool = False
    """Whether a model of pairs also applies its anatomy filters to images without masks."""
    clear_vessels: bool = True
    """If false, `one_disc` applies only the `disc` filter, and plain images may be hazy."""
    max_fid: PositiveFloat | None = None
    """Default of `--max-fid`: a set with a higher FID fails and cannot be published."""

    @property
    def requires_vessels(self) -> bool:
        """Whether the filters of vessel masks also apply to generated images without masks."""
        return self.one_disc and self.clear_vessels


class PairFilterConfig(BaseConfig):
    """Calibration of the pair filters on the validation split. `null` disables a filter."""

    agreement: float | None = Field(ge=0, lt=1)
    """False rejection rate of the filter that compares the mask with the image's vessels."""
    density: float | None = Field(ge=0, lt=1)
    """False rejection rate of the vessel density filter."""
    connectivity: float | None = Field(ge=0, lt=1)
    """False rejection rate of the vessel connectivity filter."""
    disc: float | None = Field(ge=0, lt=1)
    """False rejection rate of the optic disc filter."""
    mask_copies: float = Field(ge=0, lt=1)
    """False rejection rate of the copy check on masks."""


class PairsConfig(BaseConfig):
    """Generation of images together with their vessel masks."""

    route: Literal["joint", "cascade"]
    """One denoiser for image and mask, or a mask denoiser followed by an image denoiser."""
    size: int = Field(ge=32, le=2048)
    """Resolution of vessel segmentation and of the upscalers' output."""
    minutes: float = Field(ge=0)
    """Minutes added to the recipe's time budget."""
    filters: PairFilterConfig
    """Calibration of the pair filters."""
    clearest: float = Field(default=1, gt=0, le=1)
    """Fraction of the training images, least hazy first, whose appearance pairs are given."""
    clean_masks: bool = False
    """Whether to average generated vessel masks with a segmentation, and remove specks."""
    output_size: int | None = Field(default=None, ge=32, le=2048)
    """Default of `generate --size`, if it differs from the recipe's `size`."""
    splits: dict[Literal["train", "validation", "test"], PositiveInt] = Field(default={})
    """Default row count of each split of a set. Another `--n` keeps the proportions."""
