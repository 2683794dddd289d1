from pathlib import Path

import pytest
import torch
from procedural_fundus import write_graded_directory

from synthfundus import UserError, counterfactual, generate, sweep, train
from synthfundus.model.checkpoint import Checkpoint
from synthfundus.model.components import load_autoencoder, load_denoiser, load_grader
from synthfundus.runtime.device import DeviceContext
from synthfundus.storage.manifests import ModelManifest
from synthfundus.storage.outputs import read_manifest
from synthfundus.storage.recipe_files import load_recipe

VARIANTS = {
    f"paper-ordinal{suffix}{'-structure' * structure}": (encoding, structure)
    for suffix, encoding in (("-onehot", "one_hot"), ("", "equidistant"), ("-learned", "learned"))
    for structure in (False, True)
}


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.slow
def test_every_shrunk_variant_trains_and_generates(name, data, photos):
    encoding, structure = VARIANTS[name]
    result = train(data, recipe=name, shrink=True)
    training_data = read_manifest(Path(result["path"]), ModelManifest).data
    train_count, held_out = sum(training_data.training_counts), sum(training_data.validation_counts)
    assert held_out / (train_count + held_out) == pytest.approx(0.1, abs=0.015)
    assert result["parts"]["denoiser"]["steps"] == -(-train_count // 16)
    assert ("structure" in result["parts"]) == structure
    assert generate(n=5, no_filter=True)["counts"] == [1] * 5
    assert counterfactual(photos / "0/0_left.jpg")["structure"] == structure

    if encoding == "learned":
        assert sorted({*result["margins"]}) == result["margins"] != [0, 1, 2, 3, 4]
        assert str(result["margins"][4]) in Path(result["path"], "README.md").read_text()
        assert sweep(n=2, divisions=2)["margins"] == result["margins"]
    if encoding == "one_hot":
        for generate_fractional_stage in (lambda: generate(stage=2.5, n=1), sweep):
            with pytest.raises(UserError, match="one-hot model cannot generate the fractional"):
                generate_fractional_stage()
    else:
        assert generate(stage=2.5, n=1, no_filter=True)["counts"] == [0, 0, 0, 1, 0]


def test_full_networks_have_the_published_parameter_counts(tmp_path):
    meta = DeviceContext(torch.device("meta"), torch.float32)
    checkpoint = Checkpoint(tmp_path, load_recipe("paper-ordinal"), meta)
    with meta.device:
        networks = [load(checkpoint) for load in (load_autoencoder, load_denoiser, load_grader)]
    millions = [sum(x.numel() for x in network.parameters()) / 1e6 for network in networks]
    assert millions == pytest.approx([55.3, 458, 23.5], rel=0.002)


@pytest.mark.full_size
def test_each_full_network_takes_an_optimizer_step(tmp_path, monkeypatch, weight_updates):
    for limit in ("MAX_REFERENCE_IMAGES", "MAX_VALIDATION_IMAGES"):
        monkeypatch.setattr(f"synthfundus.tasks.components.denoiser.{limit}", 1)
    # Each zero-initialized layer blocks the gradient for one step: the grader's head, and the
    # DiT's head and then its gates.
    step_counts = {"autoencoder": 1, "grader": 2, "structure": 1, "denoiser": 3}
    settings = {
        f"{name}.schedule": {"steps": count, "batch_size": 2, "weight_decay": 0}
        for name, count in step_counts.items()
    }
    train(
        write_graded_directory(tmp_path / "photos", [12] * 5),
        recipe="paper-ordinal-learned-structure",
        only=[*step_counts],
        settings={"batch_size": 2, **settings},
    )
    vae, _, grader, structure, _, _, dit = map(sum, weight_updates)
    assert min(vae, dit) > 200
    assert min(grader, structure) > 40
