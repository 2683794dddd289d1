from pathlib import Path

import pytest

import synthfundus
from synthfundus import UserError
from synthfundus.config.effects import check_overrides_have_effect
from synthfundus.config.overrides import parse_overrides
from synthfundus.storage.recipe_files import load_recipe

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


def check_assignments(recipe_name, assignments):
    overrides = parse_overrides(assignments.split("; "))
    check_overrides_have_effect(overrides, load_recipe(recipe_name).with_overrides(overrides))


@pytest.mark.parametrize(
    ("recipe_name", "assignment", "enabling_assignment"),
    [
        ("cpu", "structure.temperature=0.2", "denoiser.structure=true"),
        ("cpu", "mask_denoiser.schedule={steps: 5}", "pairs.route=cascade"),
        ("cpu", "denoiser.margin_penalty=1", "denoiser.grade=learned"),
        ("cpu", "denoiser.schedule.fewest_steps=9", "denoiser.schedule.epochs=2"),
        ("cpu", "student.passes=2", "pairs=null"),
        ("cpu", "upscaler.adversarial_weight=1", "upscaler.discriminator={width: 4, head_dim: 4}"),
        ("smoke", "denoiser.schedule.epochs=2", "denoiser.schedule.steps=null"),
        ("smoke", "autoencoder.texture_weight=1", "pretrained=true"),
        ("gpu", "minutes=5", "denoiser.schedule.epochs=null"),
        ("gpu", "grader.schedule.share=5", "student.sampling_rounds=null"),
        ("paper-ordinal", "denoiser.cached_views=4", "denoiser.cache_latents=true"),
    ],
)
def test_a_key_is_rejected_until_it_has_an_effect(recipe_name, assignment, enabling_assignment):
    with pytest.raises(UserError, match=rf"--set {assignment.split('=')[0]}\S* has no effect"):
        check_assignments(recipe_name, assignment)
    check_assignments(recipe_name, f"{assignment}; {enabling_assignment}")


@pytest.mark.parametrize("key", ["mask_autoencoder.texture_weight", "mask_denoiser.color_jitter"])
def test_keys_that_never_have_an_effect_do_not_exist(key):
    with pytest.raises(UserError, match="Recipes have no key"):
        load_recipe("cpu").with_overrides({key: 0.5})


def test_commands_reject_keys_that_the_data_or_the_base_model_makes_irrelevant():
    data, model = STORED_DIRECTORY / "2/data", STORED_DIRECTORY / "2/model"
    with pytest.raises(UserError, match="trains no segmenter on this data"):
        synthfundus.train(data, recipe="smoke", settings={"segmenter.crop_size": 32})
    with pytest.raises(UserError, match="keeps the base model's autoencoder"):
        synthfundus.train(data, from_=model, settings={"autoencoder.schedule.steps": 5})
    with pytest.raises(UserError, match="trains no student"):
        synthfundus.benchmark("conditioning", data, settings={"student.passes": 2})
