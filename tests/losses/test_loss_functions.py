import math

import numpy as np
import pytest
import torch
from procedural_fundus import render_fundus
from torchmetrics.functional import image as reference

from synthfundus.losses.contrastive import compute_contrastive_accuracy, compute_nt_xent_loss
from synthfundus.losses.coral import compute_coral_loss, compute_expected_grade
from synthfundus.losses.reconstruction import compute_psnr, compute_ssim


def test_coral_matches_closed_form():
    logits = torch.tensor([[0.9, 0.8, 0.3, 0.1]] * 2).logit()
    expected = -(math.log(0.9 * 0.8 * 0.7 * 0.9) + math.log(0.1 * 0.2 * 0.7 * 0.9)) / 2
    assert float(compute_coral_loss(logits, torch.tensor([2, 0]))) == pytest.approx(expected)
    assert compute_expected_grade(logits).tolist() == pytest.approx([2.1, 2.1])


def test_nt_xent_matches_definition():
    torch.manual_seed(0)
    anchors = torch.randn(3, 16)
    views = torch.nn.functional.normalize(torch.cat([anchors, anchors + 0.3 * torch.randn(3, 16)]))
    odds = (views @ views.T / 0.5).exp()
    terms = [-(odds[i, (i + 3) % 6] / (odds[i].sum() - odds[i, i])).log() for i in range(6)]
    assert float(compute_nt_xent_loss(views, 0.5)) == pytest.approx(float(sum(terms)) / 6, rel=1e-5)
    assert compute_contrastive_accuracy(views) == 1
    assert compute_contrastive_accuracy(views[[0, 1, 2, 4, 5, 3]]) == 0


def test_psnr_and_ssim_match_torchmetrics():
    clean = torch.tensor(np.asarray(render_fundus(0))).permute(2, 0, 1)[None] / 255
    noisy = (clean + 0.05 * torch.randn(clean.shape)).clamp(0, 1)
    mask = torch.ones(1, 1, 128, 128)
    _, ssim_map = reference.structural_similarity_index_measure(
        noisy, clean, data_range=1.0, return_full_image=True
    )
    expected_ssim = ssim_map[..., 5:-5, 5:-5].mean()
    assert torch.allclose(compute_ssim(noisy, clean, mask), expected_ssim, atol=1e-4)
    expected_psnr = reference.peak_signal_noise_ratio(noisy, clean, data_range=1.0)
    assert torch.allclose(compute_psnr(noisy, clean, mask), expected_psnr, atol=1e-3)
