"""Builds each component's network from the recipe, for both training and inference.

Each loader builds the network that the recipe section `name` describes and passes it to
`Checkpoint.load_weights`, so an untrained component comes back with its initial weights.
"""

from torch import nn

from ..config.components import (
    AutoencoderConfig,
    CriticConfig,
    DenoiserConfig,
    DiscFinderConfig,
    DiscriminatorConfig,
    GraderConfig,
    LesionSegmenterConfig,
    SegmenterConfig,
    StructureConfig,
    UpscalerConfig,
)
from ..networks.autoencoder import Autoencoder
from ..networks.conditioning import Denoiser, DenoiserInputs
from ..networks.discriminators import RealismDiscriminator
from ..networks.dit import DiffusionTransformer
from ..networks.grader import Grader
from ..networks.patch_discriminator import PatchDiscriminator
from ..networks.retree import RetreeDenoiser
from ..networks.segmenter import Segmenter
from ..networks.structure_encoder import StructureEncoder
from ..networks.student import Student
from ..networks.unet import UNet
from ..networks.upscalers import ResidualUpscaler, RrdbUpscaler
from ..networks.vae import Vae
from ..transforms.batch import LESION_CHANNEL_COUNT
from .checkpoint import Checkpoint
from .codecs import Codec, ConcatenatedCodec, IdentityCodec


def load_autoencoder(checkpoint: Checkpoint, name: str = "autoencoder") -> Autoencoder | Vae:
    """Load `autoencoder`, `mask_autoencoder` or `lesion_autoencoder`."""
    architecture = checkpoint.recipe.get_component(name, AutoencoderConfig).shape
    channel_count = len(checkpoint.recipe.get_pixel_channels(name))
    if architecture.kind == "vae":
        return checkpoint.load_weights(name, Vae(architecture, channel_count))
    return checkpoint.load_weights(name, Autoencoder(architecture, channel_count))


def load_codec(checkpoint: Checkpoint) -> Codec:
    """Load the codec of the model's images and of any masks that it generates."""
    recipe, names = checkpoint.recipe, checkpoint.recipe.codec_component_names
    codecs: list[Codec] = [
        load_autoencoder(checkpoint, name) if name in recipe.component_names else IdentityCodec()
        for name in names
    ]
    if len(codecs) == 1:
        return codecs[0]
    pixel_counts = [len(recipe.get_pixel_channels(name)) for name in names]
    return ConcatenatedCodec(codecs, pixel_counts, [*map(recipe.get_latent_channel_count, names)])


def load_grader(checkpoint: Checkpoint, name: str = "grader") -> Grader:
    """Load the ordinal grader."""
    config = checkpoint.recipe.get_component(name, GraderConfig)
    grader = Grader(config.backbone, config.max_pool, len(checkpoint.recipe.classes))
    return checkpoint.load_weights(name, grader)


def load_structure_encoder(checkpoint: Checkpoint, name: str = "structure") -> StructureEncoder:
    """Load the structure encoder."""
    config = checkpoint.recipe.get_component(name, StructureConfig)
    return checkpoint.load_weights(name, StructureEncoder(config.shape))


def load_denoiser(checkpoint: Checkpoint, name: str = "denoiser") -> Denoiser:
    """Load `denoiser` or `mask_denoiser`."""
    recipe, is_image_denoiser = checkpoint.recipe, name == "denoiser"
    config = recipe.get_component(name, DenoiserConfig)
    structure = recipe.structure if recipe.denoiser.structure and is_image_denoiser else None
    inputs = DenoiserInputs(
        recipe.get_latent_channel_count(name),
        config.grade,
        checkpoint.normalization.removes_acquisition,
        structure.shape.width if structure else 0,
        recipe.get_latent_channel_count("mask_denoiser") if is_image_denoiser else 0,
        len(recipe.classes),
        is_image_denoiser and recipe.denoiser.context,
        tuple(span.start for span in recipe.latent_spans.values()) if recipe.can_inpaint else (),
    )
    network: Denoiser
    if config.shape.kind == "dit":
        network = DiffusionTransformer(config.shape, inputs, recipe.size // recipe.latent_factor)
    elif config.shape.kind == "retree":
        network = RetreeDenoiser(config.shape, inputs)
    else:
        network = UNet(config.shape, inputs)
    return checkpoint.load_weights(name, network)


def load_student(checkpoint: Checkpoint, name: str = "student") -> Student:
    """Load the distilled student, whose initial weights are the denoiser's."""
    recipe, denoiser = checkpoint.recipe, load_denoiser(checkpoint)
    student = Student(denoiser, recipe.student_step_count, recipe.sampling.self_guidance)
    return checkpoint.load_weights(name, student)


def load_discriminator(checkpoint: Checkpoint, feature_width: int) -> RealismDiscriminator:
    """Load `discriminator`, for a grader with `feature_width` features."""
    config = checkpoint.recipe.get_component("discriminator", DiscriminatorConfig)
    network = RealismDiscriminator(feature_width, config.width)
    return checkpoint.load_weights("discriminator", network)


def load_segmenter(checkpoint: Checkpoint, name: str = "segmenter") -> Segmenter:
    """Load `segmenter`, `lesion_segmenter` or `disc_finder`."""
    config = checkpoint.recipe.get_component(name)
    assert isinstance(config, SegmenterConfig | DiscFinderConfig)
    class_count = LESION_CHANNEL_COUNT if isinstance(config, LesionSegmenterConfig) else 1
    return checkpoint.load_weights(name, Segmenter(config.shape, class_count))


def load_upscaler(checkpoint: Checkpoint, name: str) -> nn.Module:
    """Load `upscaler` or `mask_upscaler`."""
    recipe = checkpoint.recipe
    architecture = recipe.get_component(name, UpscalerConfig).shape
    network_class = RrdbUpscaler if architecture.kind == "rrdb" else ResidualUpscaler
    factor = recipe.get_pairs().size // recipe.size
    network = network_class(architecture, recipe.get_pixel_channels(name), factor)
    return checkpoint.load_weights(name, network)


def load_patch_discriminator(checkpoint: Checkpoint, name: str) -> PatchDiscriminator:
    """Load `image_critic` or `mask_critic`."""
    architecture = checkpoint.recipe.get_component(name, CriticConfig).shape
    channel_count = len(checkpoint.recipe.get_pixel_channels(name))
    return checkpoint.load_weights(name, PatchDiscriminator(architecture, channel_count))
