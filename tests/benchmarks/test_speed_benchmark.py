import json

import pytest
from synthfundus_cli.app import app
from typer.testing import CliRunner

from synthfundus import benchmark
from synthfundus.benchmarks.speed import sampling, training
from synthfundus.benchmarks.speed.baselines import compare_quality
from synthfundus.benchmarks.speed.quality import keeps_quality
from synthfundus.storage.recipe_files import load_recipe


def run_cli(command):
    return CliRunner().invoke(app, command.split(), catch_exceptions=False).stdout


@pytest.fixture(autouse=True)
def single_round(monkeypatch):
    monkeypatch.setattr(sampling, "_ROUND_COUNT", 1)
    monkeypatch.setattr(sampling, "_BATCHES_PER_ROUND", {"paper": 1, "stock": 1, "ours": 1})


def test_speedups_compare_three_samplers_of_one_network(model):
    result = json.loads(run_cli(f"benchmark speed --model {model} --json"))
    samplers = result["samplers"]
    assert [sampler["passes"] for sampler in samplers.values()] == [200, 9, 3]
    for baseline in ("paper", "stock"):
        ratio = samplers["ours"]["images_per_second"] / samplers[baseline]["images_per_second"]
        assert result[f"speedup_vs_{baseline}"] == pytest.approx(ratio, rel=0.01)
    assert all(result["milliseconds"][s] for s in ("denoiser", "decoder", "filters", "encoding"))
    assert result["quality"] is None


def test_quality_of_pairs_includes_mask_metrics(pair_model, pair_data, monkeypatch):
    monkeypatch.setattr("synthfundus.benchmarks.speed.baselines._SEED_COUNT", 1)
    options = f"--real {pair_data} --n 50 --extractor untrained --stock-steps 2"
    stdout = run_cli(f"benchmark speed --model {pair_model} --pairs --quality {options}")
    header, *rows = stdout.splitlines()[:4]
    assert "Mask fit" in header
    assert [row.split()[0] for row in rows] == ["slow:", "ours:", "stock:"]
    assert rows[0].split()[-7:] != rows[1].split()[-7:]


def test_stock_baseline_is_cheapest_solver_that_keeps_quality():
    def score(recipe, seed):
        steps, min_steps = recipe.sampling.steps, {"unipc": 8, "dpm++": 5}[recipe.sampling.solver]
        # At four steps only the first seed passes.
        is_good = not recipe.student_step_count and (steps >= min_steps or (steps, seed) == (4, 0))
        return {"kid": 30 if is_good else 60, "grade_qwk": 0.7}

    stock, comparison = compare_quality(load_recipe("cpu"), score, None)
    assert (stock.sampling.solver, stock.sampling.steps) == ("dpm++", 5)
    assert not stock.student_step_count
    assert [row["seeds"] for row in comparison["stock"]] == [1, 1, 3, 3, 1, 3]
    assert not comparison["ours"]["keeps_quality"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"kid": 32.9}, True),
        ({"kid": 33.1}, False),
        ({"kid": 5}, True),
        ({"utility_qwk": 0.66}, False),
    ],
)
def test_quality_tolerances(changes, expected):
    reference = {"kid": 30, "grade_qwk": 0.7, "utility_qwk": 0.7}
    assert keeps_quality(reference | changes, reference) == expected


@pytest.mark.slow
def test_training_benchmark_matches_parameter_count_and_resumes(model, data, monkeypatch):
    options = {"model": model, "real": data, "minutes": 0.02, "n": 50, "extractor": "untrained"}
    stock, *our_arms = benchmark("training", **options)["arms"].values()
    assert 0.6 < stock["parameters"] / our_arms[0]["parameters"] < 1.6
    assert all(arm["kid"] <= stock["kid"] for arm in our_arms[:-1])
    assert stock["kid"] != our_arms[0]["kid"]
    monkeypatch.setattr(training, "train_network", None)
    flags = " ".join(f"--{name} {value}" for name, value in options.items())
    assert "Held-out loss" in run_cli(f"benchmark training {flags}")
