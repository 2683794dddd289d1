import json
from pathlib import Path

import pytest
from synthfundus_cli.app import app
from typer.testing import CliRunner

from synthfundus.benchmarks.conditioning.contrasts import compute_contrasts
from synthfundus.storage.manifests import ModelManifest
from synthfundus.storage.outputs import read_manifest


@pytest.mark.slow
def test_variants_share_components_and_step_counts(data):
    options = "--recipe smoke --minutes 0.05 --n 100 --extractor untrained"
    # Enough steps for the variants to generate different images, however slow the machine.
    options += " --set denoiser.schedule.steps=10 --set sampling.steps=2"
    command = ["benchmark", "conditioning", str(data), *options.split()]
    stdout = CliRunner().invoke(app, command, catch_exceptions=False).stdout
    assert "real against real" in stdout
    directory = Path(stdout.splitlines()[-1])
    table = json.loads((directory / "table.json").read_text())

    models = [read_manifest(path, ModelManifest) for path in (directory / "models").iterdir()]
    for name, distinct_count in (("autoencoder", 1), ("grader", 1), ("denoiser", 7)):
        assert len({model.files[f"{name}.safetensors"] for model in models}) == distinct_count
        assert {model.components[name].steps for model in models} == {table["steps"][name]}
    feature_files = (directory / "features").iterdir()
    assert len({path.read_bytes() for path in feature_files}) == len(table["rows"]) == 10
    assert [row["guided"] for row in table["rows"]].count(True) == 3
    assert len(table["contrasts"]) == 6 * 3


@pytest.mark.parametrize(
    ("ordinal_kid", "repeat_kid", "expected"),
    [(20, 51, "won"), (80, 51, "lost"), (46, 50, "undecided"), (20, 70, "undecided")],
)
def test_difference_must_exceed_intervals_and_seed_variance(ordinal_kid, repeat_kid, expected):
    def build_row(name, kid):
        qwk = {"qwk": 1 - kid / 100, "interval": [0.97 - kid / 100, 1.03 - kid / 100]}
        realism = {"all": {"kid": {"value": kid, "interval": [kid - 3, kid + 3]}}}
        grade = name.split("-")[0]
        return {"name": name, "grade": grade, "realism": realism, "grader": qwk, "probe": qwk}

    kids = {"learned": ordinal_kid, "one_hot": 50, "one_hot-repeat": repeat_kid}
    contrasts = compute_contrasts([build_row(name, kid) for name, kid in kids.items()])
    assert [contrast["outcome"] for contrast in contrasts] == [expected] * 3
