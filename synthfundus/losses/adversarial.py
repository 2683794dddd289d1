"""GAN losses.

Each term's gradient reaches only its own network, so one optimizer step on the sum of the terms
updates both generator and discriminator.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call


def freeze_parameters(network: nn.Module) -> Callable[..., Tensor]:
    """Return `network` as a function whose gradients reach its inputs but not its parameters."""
    parameters = {name: parameter.detach() for name, parameter in network.named_parameters()}
    return lambda *inputs: functional_call(network, parameters, inputs)


class _BalanceGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, weight: float) -> tuple[Tensor, Tensor]:
        ctx.weight = weight
        return output.clone(), output.clone()

    @staticmethod
    def backward(ctx: Any, main: Tensor, adversarial: Tensor) -> tuple[Tensor, None]:
        scale = ctx.weight * main.norm() / adversarial.norm().clamp(min=1e-20)
        return main + scale * adversarial, None


def balance_gradients(output: Tensor, weight: float) -> tuple[Tensor, Tensor]:
    """Return two copies of a generator's `output`: for the main loss, and for the GAN loss.

    The gradient through the second is scaled to `weight` times the norm of that through the
    first, like VQGAN's adaptive weight, so a winning discriminator cannot overwhelm the main loss.
    """
    return _BalanceGradients.apply(output, weight)


def compute_gan_loss(
    discriminator: nn.Module, real_inputs: Sequence[Tensor], generated_inputs: Sequence[Tensor]
) -> Tensor:
    """Return the non-saturating generator loss plus the discriminator loss.

    Apply any weight to the sum. Otherwise the discriminator's gradient would dominate clipping.

    Args:
        discriminator: Maps its inputs to logits that they are real.
        real_inputs: The discriminator's arguments for real samples.
        generated_inputs: The same for generated samples, with equal batch size.
    """
    generator_loss = F.softplus(-freeze_parameters(discriminator)(*generated_inputs)).mean()
    combined_inputs = (
        torch.cat([real, generated.detach()])
        for real, generated in zip(real_inputs, generated_inputs, strict=True)
    )
    real_logits, generated_logits = discriminator(*combined_inputs).chunk(2)
    return generator_loss + (F.softplus(-real_logits) + F.softplus(generated_logits)).mean()


def compute_relativistic_gan_losses(
    discriminator: nn.Module, real: Tensor, generated: Tensor
) -> tuple[Tensor, Tensor]:
    """Return ESRGAN's relativistic average generator loss and discriminator loss."""
    real_logits = discriminator(real)
    generated_logits = freeze_parameters(discriminator)(generated)
    return (
        _compute_relativistic_loss(generated_logits, real_logits.detach()),
        _compute_relativistic_loss(real_logits, discriminator(generated.detach())),
    )


def _compute_relativistic_loss(higher: Tensor, lower: Tensor) -> Tensor:
    """Low if each logit of `higher` exceeds the mean of `lower`, and the reverse for `lower`."""
    return (F.softplus(lower.mean() - higher).mean() + F.softplus(lower - higher.mean()).mean()) / 2


def normalize_feature_maps(
    real: Sequence[Tensor], generated: Sequence[Tensor]
) -> tuple[list[Tensor], ...]:
    """Scale two lists of [image, *feature maps] so that the real maps have unit mean square."""
    scales = [real[0].new_ones(()), *(maps.square().mean().rsqrt() for maps in real[1:])]
    return tuple([*map(torch.mul, inputs, scales)] for inputs in (real, generated))
