"""diffusers' `UNet2DModel` as a baseline denoiser, with the same conditioning as ours."""

from typing import Any

import torch
from torch import Tensor

from ...networks.conditioning import Condition, Denoiser, DenoiserInputs
from ...networks.layers import to_channels_last
from ...networks.unet import UNetArchitecture

_WIDTH_MULTIPLE = 8


class StockUNet(Denoiser):
    """A `UNet2DModel` with these level `widths`, and attention in the last `attention_levels`."""

    def __init__(self, widths: list[int], attention_levels: int, inputs: DenoiserInputs) -> None:
        from diffusers import UNet2DModel  # Deferred, because the import takes seconds.

        super().__init__(inputs, 4 * widths[0], torch.ones(1))
        kinds = ["Attn" * (depth >= len(widths) - attention_levels) for depth in range(len(widths))]
        self.unet: Any = UNet2DModel(
            in_channels=inputs.channel_count,
            out_channels=inputs.latent_channels,
            block_out_channels=tuple(widths),
            down_block_types=tuple(f"{kind}DownBlock2D" for kind in kinds),
            up_block_types=tuple(f"{kind}UpBlock2D" for kind in reversed(kinds)),
            # Its fastest configuration for a given parameter count.
            layers_per_block=1,
            attention_head_dim=None,
            norm_num_groups=_WIDTH_MULTIPLE,
            class_embed_type="identity",
        )

    def forward(self, latents: Tensor, time: Tensor, condition: Condition) -> Tensor:
        inputs = to_channels_last(self.concat_spatial_conditions(latents, condition))
        return self.unet(inputs, 1000 * time, self.embed_condition(time, condition)).sample.float()


def build_matching_stock_unet(architecture: UNetArchitecture, denoiser: Denoiser) -> StockUNet:
    """Return a stock U-Net with `architecture`'s levels and about `denoiser`'s parameter count."""

    def build_scaled(scale: float) -> StockUNet:
        multiples = [max(round(scale * w / _WIDTH_MULTIPLE), 1) for w in architecture.widths]
        widths = [_WIDTH_MULTIPLE * multiple for multiple in multiples]
        return StockUNet(widths, architecture.attention_levels, denoiser.inputs)

    def compute_mismatch(scale: float) -> int:
        with torch.device("meta"):
            return abs(count_parameters(build_scaled(scale)) - count_parameters(denoiser))

    return build_scaled(min((eighths / 8 for eighths in range(2, 17)), key=compute_mismatch))


def count_parameters(network: Denoiser) -> int:
    """Return the total number of scalar parameters."""
    return sum(parameter.numel() for parameter in network.parameters())
