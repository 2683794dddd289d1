"""The recipe sections of a model's components, each of which is one trained network."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Discriminator, Field, PositiveFloat, PositiveInt, Tag

from ..diffusion.objectives import CosineDDPM, FlowMatching, LinearDDPM, Objective, ObjectiveName
from ..networks.autoencoder import AutoencoderArchitecture
from ..networks.backbones import BackboneConfig
from ..networks.conditioning import GradeEncoding
from ..networks.dit import DitArchitecture
from ..networks.patch_discriminator import MIN_RESOLUTION, PatchDiscriminatorArchitecture
from ..networks.retree import RetreeArchitecture
from ..networks.segmenter import SegmenterArchitecture
from ..networks.structure_encoder import StructureArchitecture
from ..networks.unet import UNetArchitecture
from ..networks.upscalers import UpscalerArchitecture
from ..networks.vae import VaeArchitecture
from ..runtime.base_config import BaseConfig
from ..transforms.augmentation import AugmentationConfig
from .schedule import ScheduleConfig

# The prefix of union tags, by which error messages omit them from a key's path.
KIND_TAG = "kind "


def _discriminate_by_kind(default_kind: str, *other_kinds: str) -> Discriminator:
    def get_tag(shape: Any) -> str:
        kind = shape.get("kind") if isinstance(shape, dict) else getattr(shape, "kind", None)
        return KIND_TAG + (kind if kind in other_kinds else default_kind)

    return Discriminator(get_tag)


class Divisibility(NamedTuple):
    """The constraint that recipe key `key`, which is set to `value`, is a multiple of `divisor`."""

    key: str
    value: int
    divisor: int


class ComponentConfig(BaseConfig):
    """The base class of component sections. Every `Recipe` field of this type is a component."""

    schedule: ScheduleConfig
    """Optimization settings."""

    def iter_constraints(self, name: str, size: int, latent_factor: int) -> Iterator[Divisibility]:
        """Yield the network's divisibility constraints.

        Args:
            name: This section's key in the recipe.
            size: The recipe's image resolution.
            latent_factor: The autoencoder's downsampling factor.
        """
        yield from ()

    def list_budgeted_keys(self) -> list[str]:
        """Return this section's counts that the time budget determines when they are None."""
        return ["schedule.steps"]


class AutoencoderConfig(ComponentConfig):
    """The autoencoder whose latent space the denoiser works in."""

    shape: Annotated[
        Annotated[AutoencoderArchitecture, Tag(KIND_TAG + "plain")]
        | Annotated[VaeArchitecture, Tag(KIND_TAG + "vae")],
        _discriminate_by_kind("plain", "vae"),
    ]
    """Network architecture, selected by `kind`."""
    crop_size: PositiveInt
    """Side length of the training crops, in pixels."""
    pixel_loss: Literal["mse", "l1"] = "mse"
    """Reconstruction loss."""
    latent_noise: float = Field(ge=0)
    """Standard deviation of the noise added to latents; for a VAE, relative to the posterior's."""
    latent_weight: float = Field(default=0.01, ge=0)
    """Weight of the penalty on latent magnitude; for a VAE, of the KL divergence."""

    def iter_constraints(self, name: str, size: int, latent_factor: int) -> Iterator[Divisibility]:
        yield Divisibility(f"{name}.crop_size", self.crop_size, self.shape.downsampling_factor)
        if self.shape.kind == "vae":
            for width in self.shape.widths:
                yield Divisibility(f"{name}.shape.widths", width, self.shape.norm_groups)
        else:
            yield Divisibility(f"{name}.shape.patch_size", self.shape.patch_size, 2)


class ImageAutoencoderConfig(AutoencoderConfig):
    """The autoencoder of images, which also has perceptual losses."""

    perceptual: BackboneConfig
    """Feature network of the perceptual and texture losses."""
    perceptual_weight: float = Field(ge=0)
    """Weight of the perceptual loss, which needs `pretrained`."""
    texture_weight: float = Field(ge=0)
    """Weight of the texture loss."""
    adversarial_weight: float = Field(default=0.0, ge=0)
    """Norm of the GAN gradient relative to the reconstruction's. It needs the perceptual loss."""
    discriminator_width: PositiveInt = 32
    """Channel count of the GAN discriminator."""


class GraderConfig(ComponentConfig):
    """The ordinal classifier whose scores and features the filters use."""

    backbone: BackboneConfig
    """Feature extractor."""
    max_pool: bool = True
    """Whether the head receives max-pooled as well as average-pooled features."""
    augmentation: AugmentationConfig = AugmentationConfig()
    """Training augmentation."""


class StructureConfig(ComponentConfig):
    """The contrastive encoder of an eye's anatomy, for structure conditioning."""

    shape: StructureArchitecture
    """Network architecture."""
    temperature: PositiveFloat
    """Temperature of the contrastive loss."""
    augmentation: AugmentationConfig
    """Augmentation of the contrastive views."""


class DenoiserConfig(ComponentConfig):
    """The diffusion or flow matching network."""

    shape: Annotated[
        Annotated[UNetArchitecture, Tag(KIND_TAG + "unet")]
        | Annotated[DitArchitecture, Tag(KIND_TAG + "dit")]
        | Annotated[RetreeArchitecture, Tag(KIND_TAG + "retree")],
        _discriminate_by_kind("unet", "dit", "retree"),
    ]
    """Network architecture, selected by `kind`."""
    objective: ObjectiveName = "flow"
    """Flow matching, or DDPM noise prediction with a linear or cosine noise schedule."""
    l1_weight: float = Field(default=0.0, ge=0)
    """Weight of an L1 loss that is added to the squared error."""
    time_mean: float = 0.0
    """Mean of the logit-normal distribution of flow matching times."""
    time_std: PositiveFloat = 1.0
    """Standard deviation of the logit-normal distribution of flow matching times."""
    grade: GradeEncoding = "equidistant"
    """Encoding of the grade condition: one-hot, or ordinal with equal or learned margins."""
    grade_dropout: float = Field(ge=0, lt=1)
    """Probability of dropping the grade condition, for classifier-free guidance."""
    margin_penalty: float = Field(default=1e-4, ge=0)
    """Weight of the loss that keeps learned margins apart."""
    balance: float = Field(default=1.0, ge=0, le=1)
    """Class balancing: 1 samples all grades equally often, and 0 all images."""

    @property
    def has_shallow_head(self) -> bool:
        """Whether the U-Net has the early exit that `sampling.self_guidance` needs."""
        return self.shape.kind == "unet" and self.shape.shallow_level_count > 0

    def build_objective(self) -> Objective:
        """Return the forward process and regression target that `objective` names."""
        if self.objective == "flow":
            return FlowMatching(self.time_mean, self.time_std)
        return CosineDDPM() if self.objective == "cosine" else LinearDDPM()

    def iter_constraints(self, name: str, size: int, latent_factor: int) -> Iterator[Divisibility]:
        yield Divisibility("size", size, latent_factor * self.shape.downsampling_factor)
        if self.shape.kind == "dit":
            yield Divisibility(f"{name}.shape.head_dim", self.shape.head_dim, 4)


class ImageDenoiserConfig(DenoiserConfig):
    """The denoiser of images. A mask denoiser trains on the same augmented views."""

    structure: bool = False
    """Whether to condition on the structure encoder's embedding."""
    structure_dropout: float = Field(default=0.1, gt=0, lt=1)
    """Probability of dropping the structure condition."""
    full_width_images: PositiveInt | None = None
    """With fewer training photographs, a U-Net's widths shrink by the ratio's cube root."""
    cache_latents: bool = True
    """Whether to precompute latents. If false, every batch is augmented and encoded."""
    cached_views: PositiveInt | None = None
    """Cached latents per image: original, mirrored, then rotations. Default: by time budget."""
    max_rotation_degrees: float = Field(ge=0, le=180)
    """Maximum angle of the rotation augmentation."""
    reorientation_probability: float = Field(default=0.0, ge=0, le=1)
    """Fraction of views given an arbitrary orientation, on which the network is conditioned."""
    affine_probability: float = Field(default=0.0, ge=0, le=1)
    """Fraction of views that are zoomed, stretched and shifted, on which it is also conditioned."""
    context: bool = False
    """Whether to condition on glare and lesion areas. Samples then have no central glare."""
    inpainting_probability: float = Field(default=0.0, ge=0, lt=1)
    """Fraction of examples in which masks or image regions are given instead of generated."""
    supersample: bool = False
    """Whether to warp views at twice `size`, which keeps them sharp, if the data has it."""
    color_jitter: float = Field(default=0.0, ge=0, lt=1)
    """Maximum relative change of brightness, contrast and saturation."""


class StudentConfig(ComponentConfig):
    """The few-step student that is distilled from the guided denoiser."""

    passes: int = Field(ge=1, le=16)
    """Sampling steps per image, each one network evaluation."""
    pair_passes: int = Field(ge=1, le=16)
    """Replaces `passes` in a model of image and mask pairs."""
    minutes: float = Field(ge=0)
    """Minutes added to the recipe's time budget."""
    sampling_rounds: int | None = Field(default=None, ge=2)
    """Rounds of teacher trajectories, two batches each. Default: by time budget."""
    discriminator_width: PositiveInt
    """Channel count of the adversarial discriminators."""
    adversarial_weight: float = Field(ge=0)
    """Norm of the gradient of the GAN loss on latents, relative to the regression's."""
    feature_adversarial_weight: float = Field(default=0.0, ge=0)
    """The same for the GAN loss on decoded crops and their grader features. 0 disables it."""

    def list_budgeted_keys(self) -> list[str]:
        return ["schedule.steps", "sampling_rounds"]


class DiscriminatorConfig(ComponentConfig):
    """The realism filter's classifier of real versus generated or corrupted images."""

    width: PositiveInt
    """Hidden layer width."""
    sampling_rounds: int | None = Field(default=None, ge=2)
    """Batches of generated images for training and calibration. Default: by time budget."""

    def list_budgeted_keys(self) -> list[str]:
        return ["sampling_rounds"]  # Sampling dominates its cost, so its steps are fixed.


class SegmenterConfig(ComponentConfig):
    """The U-Net that segments vessels."""

    shape: SegmenterArchitecture
    """Network architecture."""
    crop_size: PositiveInt
    """Side length of the training crops, in pixels."""
    augmentation: AugmentationConfig
    """Training augmentation."""
    downscale_probability: float = Field(ge=0, le=1)
    """Fraction of batches that are downscaled to half resolution."""
    resample_probability: float = Field(ge=0, le=1)
    """Fraction of batches that are downscaled to half resolution and upscaled again."""
    max_noise_std: float = Field(ge=0)
    """Maximum standard deviation of the noise added to contrast-normalized images."""
    dice_weight: float = Field(ge=0)
    """Weight of a Dice loss that is added to the cross-entropy."""
    reflex_probability: float = Field(default=0.0, ge=0, le=1)
    """Fraction of crops in which wide vessels get a central light reflex. Vessels only."""

    def iter_constraints(self, name: str, size: int, latent_factor: int) -> Iterator[Divisibility]:
        yield Divisibility("size", size, max(self.shape.downsampling_factor, 8))
        yield Divisibility(f"{name}.crop_size", self.crop_size, self.shape.downsampling_factor)


class LesionSegmenterConfig(SegmenterConfig):
    """The U-Net that segments red and bright lesions."""

    size: int = Field(ge=32, le=2048, multiple_of=8)
    """Resolution of lesion segmentation, or that of the prepared data if it is lower."""
    from_starter: bool = False
    """Whether to copy the starter's network. `train` sets it if the data has no lesion masks."""

    def iter_constraints(self, name: str, size: int, latent_factor: int) -> Iterator[Divisibility]:
        yield Divisibility(f"{name}.size", self.size, self.shape.downsampling_factor)
        yield Divisibility(f"{name}.crop_size", self.crop_size, self.shape.downsampling_factor)


class DiscFinderConfig(ComponentConfig):
    """The U-Net that detects optic discs."""

    shape: SegmenterArchitecture
    """Network architecture."""


class UpscalerConfig(ComponentConfig):
    """A super-resolution network from `size` to `pairs.size`."""

    shape: UpscalerArchitecture
    """Network architecture."""
    crop_size: PositiveInt
    """Side length of the training crops at the output resolution, in pixels."""
    pixel_weight: float = Field(ge=0)
    """Weight of the pixel loss."""
    ssim_weight: float = Field(ge=0)
    """Weight of the SSIM loss."""
    mask_weight: float = Field(default=0, ge=0)
    """Weight of the mask's cross-entropy."""
    perceptual: BackboneConfig | None = None
    """Feature network of the perceptual loss. `null` disables that loss."""
    perceptual_weight: float = Field(default=1, ge=0)
    """Weight of the perceptual loss."""
    discriminator: PatchDiscriminatorArchitecture | None = None
    """Discriminator of the relativistic GAN loss. `null` disables that loss."""
    adversarial_weight: PositiveFloat = 5e-3
    """Weight of the GAN loss."""

    def iter_constraints(self, name: str, size: int, latent_factor: int) -> Iterator[Divisibility]:
        yield Divisibility(f"{name}.crop_size", self.crop_size, MIN_RESOLUTION)


class CriticConfig(ComponentConfig):
    """A patch discriminator that filters generated images or masks, as in the ReTree paper."""

    shape: PatchDiscriminatorArchitecture
    """Network architecture."""
    sample_count: int = Field(ge=4)
    """Number of generated pairs to train on."""
    threshold: float = Field(ge=0, lt=1)
    """Predicted probability of being real that a sample must exceed."""
