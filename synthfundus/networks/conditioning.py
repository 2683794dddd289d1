"""The denoisers' base class, which embeds time, grade, structure and acquisition parameters."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..runtime.grades import ICDR

GradeEncoding = Literal["one_hot", "equidistant", "learned"]

APPEARANCE_WIDTH = 4
_LAYOUT_CHANNELS = 8
# `Condition.context`, and the six entries of `Condition.transform`.
_CONTEXT_WIDTH = 3 + 6


class Condition(NamedTuple):
    """A denoiser's conditioning inputs. `size` is the latent width.

    Attributes:
        severity: From 0 to the highest grade, (batch,).
        grade_mask: 0 where the severity is dropped for classifier-free guidance, else 1, (batch,).
        appearance: Standardized mean colour and clarity, (batch, 4).
        disc_position: In FOV radii from the centre, (batch, 2).
        fov_mask: The fraction of each latent cell inside the FOV, (batch, 1, size, size).
        structure: The structure embedding, zero where it is dropped, (batch, width).
        vessel_latents: In a cascade, the mask's latents, (batch, channels, size, size).
        transform: The augmentation, which maps image coordinates to those of the upright eye,
            (batch, 2, 3). None is the identity, so that augmentation does not leak into samples.
        context: The glare, and the log areas of red and bright lesions, (batch, 3). These are
            scalar conditions, not a cross-attention context.
        known_latents: For inpainting, the clean latents, (batch, channels, size, size).
        known_mask: 1 where `known_latents` replace the noisy latents, else 0, of the same shape.
    """

    severity: Tensor
    grade_mask: Tensor
    appearance: Tensor
    disc_position: Tensor
    fov_mask: Tensor
    structure: Tensor | None = None
    vessel_latents: Tensor | None = None
    transform: Tensor | None = None
    context: Tensor | None = None
    known_latents: Tensor | None = None
    known_mask: Tensor | None = None

    def insert_known_latents(self, latents: Tensor) -> Tensor:
        """Return `latents` with the known values in place."""
        if self.known_latents is None or self.known_mask is None:
            return latents
        return torch.lerp(latents, self.known_latents, self.known_mask)


@dataclass(frozen=True)
class DenoiserInputs:
    """The fields of a `Condition` that a denoiser uses.

    Attributes:
        latent_channels: The channels that it denoises.
        grade_encoding: How it embeds the severity.
        use_acquisition: Whether it uses `appearance`, `disc_position` and `fov_mask`.
        structure_width: The width of `structure`, or 0 if unused.
        vessel_channels: The channels of `vessel_latents`, or 0 if unused.
        grade_count: The number of grades in the label scale.
        use_context: Whether it embeds `context` and `transform`.
        known_mask_channels: The channels of `known_mask` that it reads: the first of each codec.
    """

    latent_channels: int
    grade_encoding: GradeEncoding
    use_acquisition: bool
    structure_width: int
    vessel_channels: int = 0
    grade_count: int = len(ICDR)
    use_context: bool = False
    known_mask_channels: tuple[int, ...] = ()

    @property
    def channel_count(self) -> int:
        """The input channels of the first convolution."""
        map_count = self.use_acquisition * _LAYOUT_CHANNELS + len(self.known_mask_channels)
        return self.latent_channels + self.vessel_channels + map_count


class OrdinalMargins(nn.Module):
    """Learned grade positions on a line. Margins are squares, which preserves the grades' order."""

    def __init__(self, grade_count: int) -> None:
        super().__init__()
        self.sqrt_margins = nn.Parameter(torch.ones(grade_count))

    def compute_positions(self) -> Tensor:
        """Return the position of each grade, which is initially the grade itself."""
        return self.sqrt_margins.square().cumsum(0) - 1

    def forward(self, severity: Tensor) -> Tensor:
        """Interpolate the positions linearly at each `severity` (batch,)."""
        lower_grade = severity.floor().clamp(max=len(self.sqrt_margins) - 2).long()
        positions = self.compute_positions()
        return torch.lerp(
            positions[lower_grade], positions[lower_grade + 1], severity - lower_grade
        )

    def compute_margin_penalty(self) -> Tensor:
        """Return the mean reciprocal margin, which diverges as a margin approaches 0."""
        return self.sqrt_margins.square().reciprocal().mean()


class Denoiser(nn.Module):
    """Subclasses implement `forward(latents, time, condition)`.

    `latents` and the prediction are (batch, latent_channels, size, size), and `time` is (batch,)
    from 0 to 1.
    """

    has_shallow_head = False

    def __init__(self, inputs: DenoiserInputs, embedding_dim: int, frequencies: Tensor) -> None:
        super().__init__()

        def build_mlp(in_features: int) -> nn.Module:
            return nn.Sequential(
                nn.Linear(in_features, embedding_dim),
                nn.GELU(),
                nn.Linear(embedding_dim, embedding_dim),
            )

        self.inputs = inputs
        self.frequencies = nn.Buffer(frequencies, persistent=False)
        self.embed_time = build_mlp(2 * len(frequencies))
        self.embed_grade = build_mlp(
            inputs.grade_count if inputs.grade_encoding == "one_hot" else 1
        )
        self.margins = (
            OrdinalMargins(inputs.grade_count) if inputs.grade_encoding == "learned" else None
        )
        if inputs.use_acquisition:
            self.embed_appearance = build_mlp(APPEARANCE_WIDTH)
        if inputs.structure_width:  # Without a bias, a dropped structure contributes nothing.
            self.embed_structure = nn.Linear(inputs.structure_width, embedding_dim, bias=False)
        if inputs.use_context:
            self.embed_context = build_mlp(_CONTEXT_WIDTH)

    def predict_self_guided(
        self, latents: Tensor, time: Tensor, condition: Condition, weight: float
    ) -> Tensor:
        """Extrapolate the prediction away from the shallow head's by `weight`.

        This is autoguidance (Karras et al., 2024) in which the weaker model is the network's own
        first layers, so it needs no second evaluation.
        """
        if not (weight and self.has_shallow_head):
            return self(latents, time, condition)
        deep, shallow = self(latents, time, condition, True)
        return deep + weight * (deep - shallow)

    def embed_condition(self, time: Tensor, condition: Condition) -> Tensor:
        """Return the embedding (batch, embedding_dim) of the time and non-spatial conditions."""
        angles = time[:, None] * self.frequencies
        grade_embedding = self.embed_grade(self._encode_severity(condition.severity))
        embedding = (
            self.embed_time(torch.cat([angles.cos(), angles.sin()], 1))
            + grade_embedding * condition.grade_mask[:, None]
        )
        if self.inputs.use_acquisition:
            embedding = embedding + self.embed_appearance(condition.appearance)
        if condition.structure is not None:
            embedding = embedding + self.embed_structure(condition.structure)
        if self.inputs.use_context:
            embedding = embedding + self.embed_context(_build_context_vector(condition))
        return F.silu(embedding)

    def concat_spatial_conditions(self, latents: Tensor, condition: Condition) -> Tensor:
        """Insert any known latents, and append the spatial conditions as further channels."""
        vessel_latents = [] if condition.vessel_latents is None else [condition.vessel_latents]
        layout_maps = [_build_layout_maps(condition)] if self.inputs.use_acquisition else []
        known_mask = condition.known_mask
        known_maps = [
            torch.zeros_like(latents[:, :1]) if known_mask is None else known_mask[:, index, None]
            for index in self.inputs.known_mask_channels
        ]
        latents = condition.insert_known_latents(latents)
        return torch.cat([latents, *vessel_latents, *layout_maps, *known_maps], 1)

    def _encode_severity(self, severity: Tensor) -> Tensor:
        if self.inputs.grade_encoding == "one_hot":
            return F.one_hot(severity.long(), self.inputs.grade_count).float()
        position = severity if self.margins is None else self.margins(severity)
        # Every scale spans -2 to 2, so that a model can be fine-tuned to another scale.
        return position[:, None] * (4 / (self.inputs.grade_count - 1)) - 2


def _build_context_vector(condition: Condition) -> Tensor:
    """The lesion areas reveal the grade, so they are dropped with it."""
    assert condition.context is not None
    glare, lesion_areas = condition.context.tensor_split([1], 1)
    distortion = glare.new_zeros(len(glare), 6)
    if condition.transform is not None:
        distortion = 2 * (condition.transform - torch.eye(2, 3, device=glare.device)).flatten(1)
    return torch.cat([glare, lesion_areas * condition.grade_mask[:, None], distortion], 1)


def _build_layout_maps(condition: Condition) -> Tensor:
    """Encode each latent cell's position relative to the FOV and to the optic disc.

    Without these maps a small network generates zero or two discs, and disconnected vessels.
    """
    size = condition.fov_mask.shape[-1]
    axis = (torch.arange(size, device=condition.fov_mask.device) + 0.5) * 2 / size - 1
    grid = torch.stack(torch.meshgrid(axis, axis, indexing="xy"))
    positions = grid.expand(len(condition.disc_position), -1, -1, -1)
    offsets = positions - condition.disc_position[..., None, None]
    distances = offsets.square().sum(1, keepdim=True).sqrt()
    disc_map = 3 * torch.exp(-((distances / 0.15) ** 2))
    if condition.transform is not None:
        linear, translation = condition.transform[..., None, None].tensor_split([2], 2)
        positions = (linear * positions[:, None]).sum(2) + translation[:, :, 0]
    rim_map = 2 * positions.square().sum(1, keepdim=True).clamp(max=1) ** 3 - 1
    directions = offsets / (distances + 0.05)
    maps = [2 * condition.fov_mask - 1, positions, directions, distances - 1, disc_map, rim_map]
    return torch.cat(maps, 1)
