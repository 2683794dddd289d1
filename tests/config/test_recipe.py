import pytest
import yaml

from synthfundus import UserError
from synthfundus.config.overrides import parse_overrides
from synthfundus.runtime.bundled_recipes import list_bundled_recipes
from synthfundus.storage.recipe_files import load_recipe


@pytest.mark.parametrize("name", sorted(list_bundled_recipes()))
def test_a_saved_recipe_round_trips(name, tmp_path):
    (tmp_path / "r.yaml").write_text(load_recipe(name).to_yaml())
    assert load_recipe(tmp_path / "r.yaml") == load_recipe(name)


def test_a_saved_recipe_includes_default_values():
    saved = yaml.safe_load(load_recipe("cpu").to_yaml())
    assert (saved["form"], saved["denoiser"]["schedule"]["adam_beta2"]) == ("flat", 0.99)


def test_component_names_follow_the_settings():
    recipe = load_recipe("cpu").without_masks()
    expected = ["autoencoder", "grader", "denoiser", "student", "discriminator"]
    assert recipe.component_names == expected
    changed = recipe.with_overrides({"denoiser.structure": True, "denoiser.objective": "linear"})
    assert {*changed.component_names} ^ {*expected} == {"structure", "student"}


def test_a_shape_of_another_kind_replaces_the_old_one():
    shape = {"kind": "dit", "patch_size": 2, "heads": 2, "head_dim": 8, "blocks": 1}
    recipe = load_recipe("cpu").with_overrides({"denoiser.shape": shape})
    assert recipe.denoiser.shape.model_dump() == shape


def test_a_file_and_an_override_change_only_the_keys_they_name(tmp_path):
    (tmp_path / "r.yaml").write_text("extends: cpu\ngrader: {schedule: {learning_rate: 0.0001}}")
    overrides = parse_overrides(["grader.schedule.learning_rate=1e-4"])
    changed = load_recipe("cpu").with_overrides(overrides)
    assert load_recipe(tmp_path / "r.yaml") == changed != load_recipe("cpu")


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("sampling.stps=3", "no key 'sampling.stps'; did you mean 'sampling.steps'"),
        ("sampling.steps=0", "sampling.steps cannot be 0"),
        ("size=100", "multiple of 32"),
        ("segmenter=null", "lacks 'segmenter'"),
        ("denoiser.shape.widths=[]", "denoiser.shape.widths cannot be"),
        ("denoiser.shape.heads=4", "another kind of network"),
        ("denoiser.grade=ordinal", "'one_hot', 'equidistant' or 'learned'"),
        ("sampling.solver=ddim", "DDIM does not solve flow matching"),
        ("size", "KEY=VALUE"),
        ("size=[", "not valid YAML"),
    ],
)
def test_an_invalid_override_is_named(assignment, message):
    with pytest.raises(UserError, match=message):
        load_recipe("cpu").with_overrides(parse_overrides([assignment]))
