"""The GPU code paths of training, run without a GPU. `pytest -s` prints each step's counts."""

from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from simulated_gpu import DEVICE, simulate_gpu, stub_cuda_memory
from torch import nn

from synthfundus import UserError, train
from synthfundus.config.schedule import ScheduleConfig
from synthfundus.runtime import distributed
from synthfundus.runtime.device import DeviceContext, select_device, to_device
from synthfundus.storage.recipe_files import load_recipe
from synthfundus.training import loop
from synthfundus.training.loop import TrainingRun, train_network
from synthfundus.training.train_step import TrainStep

SCHEDULE = ScheduleConfig(
    share=1,
    batch_size=4,
    optimizer="adamw",
    learning_rate=0.01,
    weight_decay=0,
    warmup_steps=1,
    ema_span=0.1,
)


@pytest.fixture
def cuda_branches(monkeypatch):
    """Take the CUDA branches with plain CPU tensors, which `torch.compile` can trace."""

    def pin_memory(tensor):
        assert not torch.compiler.is_compiling(), "pin_memory cannot be traced"
        return tensor

    monkeypatch.setattr(DeviceContext, "is_cuda", True)
    monkeypatch.setattr("synthfundus.runtime.device.needs_upload", lambda *_: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    stub_cuda_memory(monkeypatch)
    yield
    torch.compiler.reset()


def train_linear(directory, loss_scale=lambda: 1.0, seconds=60, **overrides):
    device_context = select_device("fp32")
    torch.manual_seed(0)
    network = nn.Linear(2, 1).to(device_context.device)
    task = SimpleNamespace(
        sample_batch=lambda size: to_device(torch.randn(size, 2), device_context.device),
        compute_loss=lambda network, inputs: loss_scale() * network(inputs).square().mean(),
        validate=lambda _: {},
    )
    run = TrainingRun.without_budget(directory, 0, device_context)
    train_network("linear", network, task, SCHEDULE.model_copy(update=overrides), run, seconds)
    return network, run


def test_simulated_gpu_rejects_mixed_devices_and_counts_waits():
    with simulate_gpu() as counts:
        values = to_device(torch.arange(3.0), DEVICE)
        with pytest.raises(RuntimeError, match="same device"):
            values + torch.ones(3)
        assert (counts.host_to_device_copies, counts.synchronizations) == (1, 0)
        assert (2 * values).tolist() == [0, 2, 4]
        assert float(values[torch.tensor([1])]) == 1  # A blocking upload, then a download.
        assert values[values > 0].shape == (2,)
        assert (counts.host_to_device_copies, counts.synchronizations) == (2, 4)


@pytest.mark.parametrize(
    ("recipe_name", "data_name", "overrides"),
    [
        ("smoke", "pair_data", {"denoiser.structure": True, "lesion_segmenter": None}),
        ("smoke", "lesion_data", {"pairs": None, "denoiser.affine_probability": 0.5}),
        ("paper-retree", "pair_data", {"sampling.steps": 2, "denoiser.cache_latents": False}),
    ],
)
def test_no_component_mixes_devices_or_waits_within_a_step(
    recipe_name, data_name, overrides, request, monkeypatch
):
    data, shrink = request.getfixturevalue(data_name), recipe_name != "smoke"
    names = load_recipe(recipe_name, shrink).with_overrides(overrides).component_names
    step_counts, run_step = [], TrainStep.run

    def run_and_count(*arguments):
        counts.reset()
        result = run_step(*arguments)
        step_counts.append((counts.operator_calls, counts.host_to_device_copies, counts.sync_sites))
        counts.reset()
        return result

    monkeypatch.setattr(TrainStep, "run", run_and_count)
    settings = overrides | {f"{name}.schedule.steps": 2 for name in names}
    with simulate_gpu() as counts:
        result = train(data, recipe=recipe_name, shrink=shrink, settings=settings)
    assert result["hardware"].startswith(DEVICE.type)
    # The first step also fills per-device caches of constants.
    for name, (call_count, copy_count, sync_sites) in zip(names, step_counts[1::2], strict=True):
        print(f"{name}: {call_count} operator calls, {copy_count} host-to-device copies")
        assert call_count > 0 and sync_sites == Counter(), name


def test_loop_waits_for_the_device_and_the_ranks_once_in_ten_steps(tmp_path, monkeypatch):
    collective_calls = []
    for name in ("run_on_main_process", "all_gather"):
        collective = getattr(distributed, name)
        monkeypatch.setattr(
            distributed, name, lambda x, f=collective: collective_calls.append(x) or f(x)
        )

    def count_waits(step_count):
        collective_calls.clear()
        with simulate_gpu() as counts:
            train_linear(tmp_path / str(step_count), steps=step_count)
        return counts.synchronizations, len(collective_calls)

    short, long = count_waits(11), count_waits(51)
    assert (long[0] - short[0], long[1] - short[1]) == (4, 4)


def test_divergence_between_synchronizations_is_never_checkpointed(
    tmp_path, cuda_branches, monkeypatch
):
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", -1)
    monkeypatch.setattr(loop, "_MAX_OVERHEAD_FRACTION", 1e9)
    scales = iter([1.0] * 5)  # The memory probe, then four steps.
    with pytest.raises(UserError, match="diverged at step 4"):
        train_linear(tmp_path, partial(next, scales, float("nan")), steps=30)
    assert train_linear(tmp_path, steps=30)[0].weight.isfinite().all()


def test_epoch_limit_holds_with_infrequent_synchronization(tmp_path, cuda_branches):
    _, run = train_linear(tmp_path, most_epochs=30)
    assert run.time_budget.counts == {"linear.schedule.steps": 30}


def test_compilation_failure_falls_back_to_eager(tmp_path, cuda_branches, monkeypatch, capsys):
    def fail_to_compile(*_):
        raise OSError("no C compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=fail_to_compile))
    fallback, eager = (
        train_linear(tmp_path / str(enabled), steps=3, compile=enabled)[0]
        for enabled in (True, False)
    )
    assert "continues in eager mode" in capsys.readouterr().err
    assert torch.equal(fallback.weight, eager.weight)


def test_every_compiled_component_of_the_gpu_recipe_takes_steps(data, cuda_branches, monkeypatch):
    recipe, is_compiled, run_step = (
        load_recipe("gpu", shrink=True).without_masks(),
        [],
        TrainStep.run,
    )
    names = recipe.component_names[: recipe.component_names.index("student") + 1]

    def run_and_record(train_step, *arguments):
        is_compiled.append(train_step.is_compiled)
        return run_step(train_step, *arguments)

    monkeypatch.setattr(TrainStep, "run", run_and_record)
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True)
    )
    settings = {f"{name}.schedule": {"steps": 2, "batch_size": 2} for name in names}
    # A step that recompiled would exceed this limit, which `fullgraph` makes an error.
    with torch._dynamo.config.patch(recompile_limit=1):
        train(
            data, recipe="gpu", shrink=True, only=names, settings=settings | {"student.passes": 1}
        )
    expected = [recipe.get_component(name).schedule.compile for name in names]
    assert is_compiled[1::2] == expected and recipe.student.schedule.compile
