"""`--device`, with `torch.cuda` stubbed to describe a GPU."""

from contextlib import nullcontext

import pytest
import torch
from synthfundus_cli.app import app
from typer.testing import CliRunner

from synthfundus import UserError
from synthfundus.runtime import device as device_module
from synthfundus.runtime.device import select_device
from synthfundus.runtime.device_choice import use_device
from synthfundus.runtime.seeding import fork_seeded_rng
from synthfundus.tasks.recipe_selection import select_recipe

COMPUTING_COMMANDS = ["train", "generate", "filter", "evaluate", "sweep", "publish"]
COMPUTING_COMMANDS += ["counterfactual photo.png"]
COMPUTING_COMMANDS += [
    f"benchmark {name}"
    for name in ("conditioning", "grading", "hardware", "speed", "training", "vessels")
]


@pytest.fixture
def stub_gpu(monkeypatch):
    def install_stubs(name, capability):
        def create_ones(*shape, device):
            if capability < (7, 5):
                raise RuntimeError("CUDA error: no kernel image is available for execution")
            return torch.zeros(shape)

        stubs = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "device": lambda _: nullcontext(),
            "get_device_name": lambda _: name,
            "get_device_capability": lambda _: capability,
            "get_arch_list": lambda: ["sm_75", "sm_80"],
            "is_bf16_supported": lambda including_emulation: capability >= (8, 0),
        }
        for attribute, stub in stubs.items():
            monkeypatch.setattr(torch.cuda, attribute, stub)
        monkeypatch.setattr(torch, "ones", create_ones)

    device_module._inspect_gpu.cache_clear()
    yield install_stubs
    device_module._inspect_gpu.cache_clear()


@pytest.mark.parametrize("command", COMPUTING_COMMANDS)
def test_every_computing_command_validates_the_device_first(command):
    result = CliRunner().invoke(app, [*command.split(), "--device", "tpu"])
    assert result.exit_code == 1
    assert "--device must be auto, cpu, cuda or cuda:N, got 'tpu'" in result.output


@pytest.mark.parametrize(
    ("device", "message"), [("mps", "MPS lacks"), ("cuda:1", "cuda:1 is not available.*finds 1")]
)
def test_unusable_device_is_rejected(stub_gpu, device, message):
    stub_gpu("A100", (8, 0))
    with pytest.raises(UserError, match=message):
        select_device(device=device)


def test_gpu_index_is_rejected_under_a_launcher(stub_gpu, monkeypatch):
    stub_gpu("A100", (8, 0))
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match="every rank on one GPU"), use_device("cuda:0"):
        pass


def test_cpu_choice_overrides_a_gpu_for_its_block_only(stub_gpu):
    stub_gpu("A100", (8, 0))
    with use_device("cpu"), fork_seeded_rng("no CUDA generator exists"):
        assert select_device().device.type == "cpu"
        assert select_recipe(None, False, None, {}).name == "cpu"
    assert str(select_device()) == "cuda, bfloat16"
    assert select_recipe(None, False, None, {}).name == "gpu"


def test_gpu_without_kernels_is_reported_with_a_remedy(stub_gpu):
    stub_gpu("Tesla V100", (7, 0))
    with pytest.raises(UserError, match=r"no kernels for the Tesla V100 \(sm_70\).*--device cpu"):
        select_device()


def test_gpu_without_bf16_uses_fp32_and_explains_it(stub_gpu, capsys):
    stub_gpu("Tesla T4", (7, 5))
    assert str(select_device()) == "cuda, float32"
    assert "Tesla T4 has no bf16" in capsys.readouterr().err
