import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler

from synthfundus.diffusion.guidance import build_editing_predictor, build_guided_predictor
from synthfundus.diffusion.noise import sample_seeded_noise
from synthfundus.diffusion.objectives import CosineDDPM, FlowMatching, LinearDDPM
from synthfundus.diffusion.sampling import SamplingConfig, sample_latents

FLOW = FlowMatching(0.5, 1.2)
SOLVER_CASES = [
    (FLOW, "dpm++", 0.7),
    (FLOW, "unipc", 1.5),
    (LinearDDPM(), "ddim", 1),
    (LinearDDPM(), "unipc", 1),
]

ALL_SOLVERS = [
    *((FLOW, solver, shift) for solver in ("dpm++", "unipc") for shift in (0.05, 1.3, 20)),
    *(
        (objective, solver, 1)
        for objective in (LinearDDPM(), CosineDDPM())
        for solver in ("dpm++", "unipc", "ddim", "ddpm")
    ),
]


def build_config(solver, shift, steps):
    return SamplingConfig(
        solver=solver, steps=steps, shift=shift, guidance=1, guidance_interval=(0, 1)
    )


def build_gaussian_predictor(objective, mean, std):
    """Return the optimal predictor for Gaussian data."""

    def predict(x, time):
        one, zero, times = torch.ones(1), torch.zeros(1), torch.tensor([time])
        (alpha, clean_weight), (sigma, noise_weight) = (
            objective.add_noise(*endpoints, times) for endpoints in ((one, zero), (zero, one))
        )
        residual = (x - alpha * mean) / (alpha**2 * std**2 + sigma**2)
        return clean_weight * (mean + alpha * std**2 * residual) + noise_weight * sigma * residual

    return predict


def test_flow_path_is_linear():
    clean, noise = torch.full((3, 2, 2), 2.0), torch.full((3, 2, 2), -6.0)
    noisy, velocity = FLOW.add_noise(clean, noise, torch.tensor([0, 0.25, 1]))
    assert noisy[:, 0, 0].tolist() == [2, 0, -6]
    assert (velocity == -8).all()


def test_flow_times_are_logit_normal():
    torch.manual_seed(0)
    logits = FLOW.sample_times(50_000).logit()
    assert (float(logits.mean()), float(logits.std())) == pytest.approx((0.5, 1.2), abs=0.02)


@pytest.mark.parametrize(
    ("weight", "time", "expected", "evaluation_count"),
    [(3, 0.5, 2 + 3 * (5 - 2), 2), (0, 0.5, 2, 1), (1, 0.5, 5, 1), (3, 0.1, 5, 1), (3, 0.95, 5, 1)],
)
def test_guidance_value_and_evaluation_count(weight, time, expected, evaluation_count):
    calls = []

    def build_constant(value):
        return lambda noisy, _: calls.append(value) or torch.full_like(noisy, value)

    predict = build_guided_predictor(build_constant(2), [(build_constant(5), weight)], (0.2, 0.9))
    assert predict(torch.zeros(1), time) == expected
    assert len(calls) == evaluation_count


def test_dual_guidance_matches_paper_formula():
    null, grade, structure = (lambda noisy, _, offset=n: noisy + offset for n in (2, 5, -1))
    predict = build_guided_predictor(null, [(grade, 7), (structure, 1.5)])
    assert predict(torch.zeros(1), 0.5) == 2 + 7 * (5 - 2) + 1.5 * (-1 - 2)


def test_guidance_applies_to_leading_channels_only():
    predict = build_guided_predictor(lambda x, _: 0 * x, [(lambda x, _: x, 3.0)], channel_count=2)
    assert predict(torch.ones(1, 3, 1, 1), 0.5).flatten().tolist() == [3, 3, 1]


def test_linear_schedule_matches_diffusers_at_every_timestep():
    torch.manual_seed(0)
    times, (clean, noise) = LinearDDPM().sample_times(20_000), torch.randn(2, 20_000, 3)
    timesteps = (1000 * times).round().long()
    noisy, target = LinearDDPM().add_noise(clean, noise, times)
    assert timesteps.unique().tolist() == list(range(1000))
    assert torch.allclose(noisy, DDPMScheduler().add_noise(clean, noise, timesteps), atol=1e-5)
    assert torch.equal(target, noise)


@pytest.mark.parametrize(("objective", "solver", "shift"), SOLVER_CASES)
def test_sampler_maps_noise_to_known_gaussian(objective, solver, shift):
    noise = sample_seeded_noise([1, 2], (1, 8, 8))
    predict = build_gaussian_predictor(objective, 1.5, 0.6)
    samples = sample_latents(predict, objective, build_config(solver, shift, 100), noise)
    assert torch.allclose(samples, 1.5 + 0.6 * noise, atol=0.06)


@pytest.mark.parametrize(("objective", "solver", "shift"), ALL_SOLVERS)
def test_extreme_step_counts_sample_known_gaussian(objective, solver, shift):
    noise = sample_seeded_noise([1], (4000,))
    noise, predict = (
        (noise - noise.mean()) / noise.std(),
        build_gaussian_predictor(objective, 1.5, 0.6),
    )
    for steps in (1, 2, 3, 16, 501, 1000):
        samples = sample_latents(predict, objective, build_config(solver, shift, steps), noise)
        assert float(samples.mean()) == pytest.approx(1.5, abs=0.04), steps
        # Discretization shrinks the spread: one step can only return the posterior mean.
        max_shrinkage = 2 * max(shift, 1 / shift) ** 0.5 / steps
        assert 0.57 - max_shrinkage < float(samples.std()) < 0.65, steps


@pytest.mark.parametrize(("objective", "solver", "shift"), ALL_SOLVERS)
def test_every_step_count_descends_strictly_from_noise(objective, solver, shift):
    for steps in range(1, 1001):
        _, times = objective.build_scheduler(solver, steps, shift, torch.device("cpu"))
        assert len(times) in (steps, 999) and times[0] > 0.979, steps
        assert (torch.tensor(times).diff() < 0).all(), steps


@pytest.mark.parametrize("steps", [50, 100, 1000])
def test_respaced_ddim_equals_diffusers_where_its_stride_is_exact(steps):
    objective, x = LinearDDPM(), sample_seeded_noise([1], (8,))
    predict = build_gaussian_predictor(objective, 1.5, 0.6)
    samples = sample_latents(predict, objective, build_config("ddim", 1, steps), x)
    scheduler = DDIMScheduler(clip_sample=False)
    scheduler.set_timesteps(steps)
    for timestep in scheduler.timesteps:
        x = scheduler.step(predict(x, float(timestep / 1000)), timestep, x).prev_sample
    assert torch.equal(samples, x)


@pytest.mark.parametrize(("objective", "solver", "shift"), SOLVER_CASES)
def test_anchored_edit_changes_only_where_conditions_differ(objective, solver, shift):
    noise, clean = sample_seeded_noise([1, 2], (2, 50))
    source, target = (
        build_gaussian_predictor(objective, torch.tensor([[0.0], [mean]]), 1) for mean in (0, 2)
    )

    def compute_change(anchor, start_time):
        predict = build_editing_predictor(target, anchor, objective, (clean, noise), start_time)
        config = build_config(solver, shift, 100)
        return sample_latents(predict, objective, config, noise, clean) - clean

    assert compute_change(source, 1)[0].abs().max() < 0.05
    assert 0.1 < compute_change(source, 0.3)[1].mean() < compute_change(source, 1)[1].mean()
    assert compute_change(None, 0.5)[0].std() > 0.3


def test_noise_depends_on_all_seed_bits_and_not_on_batch():
    batch = sample_seeded_noise([5, 5 + 2**32], (8,))
    assert torch.equal(batch[1], sample_seeded_noise([5 + 2**32], (8,))[0])
    assert not torch.equal(*batch)
