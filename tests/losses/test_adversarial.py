import torch
import torch.nn.functional as F
from torch import nn

from synthfundus.losses.adversarial import compute_gan_loss, compute_relativistic_gan_losses


def build_batch():
    torch.manual_seed(0)
    return nn.Linear(3, 1), torch.randn(4, 3), torch.randn(4, 3, requires_grad=True)


def test_gan_loss_gives_each_network_only_its_own_gradient():
    discriminator, real, generated = build_batch()
    inputs = generated, discriminator.weight
    actual = torch.autograd.grad(compute_gan_loss(discriminator, [real], [generated]), inputs)
    generator_loss = F.softplus(-discriminator(generated)).mean()
    discriminator_loss = F.softplus(-discriminator(real)) + F.softplus(discriminator(generated))
    assert torch.allclose(actual[0], torch.autograd.grad(generator_loss, generated)[0])
    assert torch.allclose(actual[1], torch.autograd.grad(discriminator_loss.mean(), inputs[1])[0])


def test_relativistic_losses_reach_only_their_own_network():
    discriminator, real, generated = build_batch()
    inputs = generated, discriminator.weight
    has_gradient = [
        [gradient is not None for gradient in torch.autograd.grad(loss, inputs, allow_unused=True)]
        for loss in compute_relativistic_gan_losses(discriminator, real, generated)
    ]
    assert has_gradient == [[True, False], [False, True]]
