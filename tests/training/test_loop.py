import contextlib
import itertools
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from synthfundus import UserError
from synthfundus.config.schedule import ScheduleConfig
from synthfundus.runtime.device import select_device
from synthfundus.runtime.seeding import fork_seeded_rng
from synthfundus.training import loop, time_budget
from synthfundus.training.loop import TrainingRun, train_network
from synthfundus.training.muon import orthogonalize_matrices
from synthfundus.training.optimizers import build_optimizers
from synthfundus.training.repetition import RepetitionState
from synthfundus.training.state import TrainingState
from synthfundus.training.time_budget import TimeBudget

SCHEDULE = ScheduleConfig(
    share=1,
    batch_size=4,
    optimizer="muon",
    learning_rate=0.01,
    weight_decay=0.1,
    warmup_steps=3,
    ema_span=0.1,
)


class FakeClock:
    now = 0.0

    def monotonic(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    clock = FakeClock()
    for module in (loop, time_budget):
        monkeypatch.setattr(module, "time", clock)
    return clock


def build_schedule(**overrides):
    return SCHEDULE.model_copy(update=overrides)


def build_stub_task(compute_loss):
    return SimpleNamespace(sample_batch=range, compute_loss=compute_loss, validate=lambda _: {})


def train_identity(directory, clock, schedule=SCHEDULE, interrupt_after=None, loss_scale=1.0):
    """Learn the identity function for 400 seconds, at two seconds a step."""
    batch_counter, device_context = itertools.count(), select_device()

    def sample_batch(batch_size=4):
        if next(batch_counter) == interrupt_after:
            raise KeyboardInterrupt
        clock.now += 2
        return torch.randn(batch_size, 3, 4, 4).to(device_context.device)

    def compute_loss(network, x):
        return loss_scale * (network(x) - x).square().mean()

    with fork_seeded_rng("network"):
        network = nn.Sequential(
            nn.Conv2d(3, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 3, 1)
        )
    device_context.prepare_for_inference(network)
    task = SimpleNamespace(
        sample_batch=sample_batch,
        compute_loss=compute_loss,
        validate=lambda network: {"loss": float(compute_loss(network, sample_batch()))},
    )
    budget = TimeBudget(directory / "budget.json", 7, clock.now)
    run = TrainingRun(directory, 0, device_context, budget)
    metrics = train_network("toy", network, task, schedule, run, 400 - budget.get_elapsed_seconds())
    weights = nn.utils.parameters_to_vector(x.contiguous() for x in network.parameters())
    return weights, budget, metrics


@pytest.mark.parametrize(
    "interrupt_after", [None, 50, 150], ids=["uninterrupted", "count open", "count fixed"]
)
def test_timed_run_meets_its_budget_and_equals_a_fixed_step_run(tmp_path, clock, interrupt_after):
    if interrupt_after:
        with pytest.raises(KeyboardInterrupt):
            train_identity(tmp_path / "a", clock, interrupt_after=interrupt_after)
    weights, budget, metrics = train_identity(tmp_path / "a", clock)
    assert budget.get_elapsed_seconds() == pytest.approx(400, rel=0.03)
    assert metrics["loss"] < 0.01
    schedule = build_schedule(steps=budget.counts["toy.schedule.steps"])
    assert torch.equal(weights, train_identity(tmp_path / "b", clock, schedule)[0])


def test_round_count_is_timed_once_and_then_persisted(tmp_path, clock):
    def count_rounds(seconds_per_round):
        def run_round(_index):
            clock.now += seconds_per_round

        budget = TimeBudget(tmp_path / "budget.json", 1, clock.now)
        return budget.run_rounds("key", None, 10, range(2, 99), run_round)

    assert (count_rounds(2), count_rounds(9)) == (5, 5)


def test_nan_loss_stops_the_run(tmp_path, clock):
    with pytest.raises(UserError, match="diverged at step 0"):
        train_identity(tmp_path, clock, loss_scale=float("nan"))


def test_ema_follows_the_power_function():
    network = nn.Linear(1, 1, bias=False)
    state = TrainingState(network, build_schedule(ema_span=0.5), torch.float32)
    for value in (1.0, 2.0, 3.0):
        nn.init.constant_(network.weight, value)
        state.advance()
    assert float(state.ema_network.weight) == pytest.approx((1 * 1 + 3 * 2 + 5 * 3) / 9)


@pytest.mark.parametrize("shape", [(1, 16, 48), (1, 48, 16)])
def test_orthogonalization_equalizes_singular_values_and_keeps_the_vectors(shape):
    torch.manual_seed(0)
    u, _, vh = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    values = u.mT @ orthogonalize_matrices(u * torch.linspace(0.1, 5, 16) @ vh) @ vh.mT
    assert torch.allclose(values[0], torch.eye(16), atol=0.35)


def test_learning_rate_overrides_apply_by_prefix_without_decay(tmp_path):
    schedule = build_schedule(optimizer="adamw", weight_decay=0, warmup_steps=1, ema_span=0)
    schedule = schedule.model_copy(
        update={"steps": 10, "learning_rate_decay": False, "learning_rate_overrides": {"a": 0.1}}
    )
    network = nn.ParameterDict({name: torch.zeros(1) for name in "ab"})
    task = build_stub_task(lambda network, _: -sum(network.parameters()).sum())
    run = TrainingRun.without_budget(tmp_path, 0, select_device())
    train_network("toy", network, task, schedule, run, 60)
    assert [x.item() for x in network.values()] == pytest.approx([1, 0.1], rel=1e-3)


def test_unmatched_learning_rate_override_is_rejected():
    schedule = build_schedule(learning_rate_overrides={"haed": 0.1})
    with pytest.raises(UserError, match=r"'haed'.*top-level names are head"):
        build_optimizers(schedule, nn.ModuleDict({"head": nn.Linear(1, 1)}), torch.float32)


def test_batch_is_repeated_while_its_loss_exceeds_the_best_epoch_mean():
    repetition, batch_indices = RepetitionState(), []
    for loss in [9, 3, *[7] * 3, 7, 6, 5]:  # The first epoch's mean is 6.
        batch_indices.append(repetition.batch_index)
        repetition.record_loss(loss, max_attempts=3, batches_per_epoch=2)
    assert batch_indices == [0, 1, 2, 2, 2, 3, 3, 4]
    assert repetition.min_epoch_loss == 6


def test_repeated_steps_reuse_their_noise_count_as_steps_and_resume(tmp_path, clock):
    def record_noise(directory, interrupt_after=None):
        noise = []

        def compute_loss(network, _batch):
            if len(noise) == interrupt_after:
                raise KeyboardInterrupt
            clock.now += 100
            noise.append(torch.rand(()).item())
            return network.weight.sum() * 0 + noise[-1]

        run = TrainingRun.without_budget(directory, 0, select_device())
        task, schedule = build_stub_task(compute_loss), build_schedule(steps=30, repeats=5)
        with contextlib.suppress(KeyboardInterrupt):
            train_network("toy", nn.Linear(1, 1), task, schedule, run, 60, epoch_size=12)
        return noise

    expected = record_noise(tmp_path / "a")
    run_lengths = [len(list(group)) for _, group in itertools.groupby(expected)]
    assert (len(expected), run_lengths[:3], {*run_lengths[:-1]}) == (30, [1, 1, 1], {1, 5})
    assert record_noise(tmp_path / "b", 11) + record_noise(tmp_path / "b") == expected


def test_time_budget_respects_the_epoch_limit(tmp_path, clock):
    _, budget, _ = train_identity(tmp_path, clock, build_schedule(most_epochs=30))
    assert budget.counts == {"toy.schedule.steps": 30}
