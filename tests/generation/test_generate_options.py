"""`--counts`, `--eye`, `--dry-run` and the soft label."""

import csv
import json
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
from set_helpers import copy_with_thresholds, read_card, read_set_samples
from synthfundus_cli.app import app
from typer.testing import CliRunner

from synthfundus import UserError, export, generate, publish
from synthfundus import filter as filter_set
from synthfundus.filters.pipeline import FilterDecision
from synthfundus.generation import dry_run, planning
from synthfundus.generation.layout import SetLayout
from synthfundus.generation.mask_labelling import MaskLabeller
from synthfundus.generation.rejection_sampling import LowAcceptanceRateError, RejectionSampler
from synthfundus.runtime.device import select_device
from synthfundus.runtime.grades import ICDR
from synthfundus.storage.recipe_files import load_recipe
from synthfundus.transforms.acquisition import measure_acquisition
from synthfundus.transforms.batch import ImageBatch
from synthfundus.transforms.fov import infer_aperture


@pytest.fixture
def permissive_model(model, tmp_path):
    return copy_with_thresholds(model, tmp_path / "permissive")


def test_counts_sets_each_stage_from_text_or_a_mapping(permissive_model):
    arguments = ["generate", f"--model={permissive_model}", "--counts=4=3, severe=2,0=0", "--json"]
    result = json.loads(CliRunner().invoke(app, arguments).stdout)
    assert result["counts"] == [0, 0, 0, 2, 3]
    assert sorted(sample.label for sample in read_set_samples(result)) == [3, 3, 4, 4, 4]
    assert generate(model=permissive_model, counts={3: 2, 4: 3})["path"] == result["path"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"counts": "3"}, "--counts must have the form .* got '3'"),
        ({"counts": {3: -1}}, "--counts must have the form"),
        ({"counts": {3: 1.5}}, "--counts must have the form"),
        ({"counts": "7=1"}, "--counts 7 is not a valid stage"),
        ({"counts": "3=1,severe=2"}, "--counts names stage 3 twice"),
        ({"counts": "3=0"}, "total of --counts must be between 1 and"),
        ({"counts": "3=1", "n": 5}, "drop --stage, --n"),
        ({"eye": "both"}, "--eye must be left or right, got 'both'"),
    ],
)
def test_invalid_options_are_named(options, message):
    with pytest.raises(UserError, match=message):
        generate(model="starter", **options)


def test_eye_needs_a_model_that_is_conditioned_on_the_disc():
    with pytest.raises(UserError, match="--eye left needs a model"):
        planning.validate_eye(load_recipe("paper-ordinal"), "left")


@pytest.mark.parametrize(("eye", "sign"), [("left", -1), ("right", 1)])
def test_eye_puts_the_optic_disc_on_its_side(eye, sign):
    samples = read_set_samples(generate(model="starter", stage=0, n=6, eye=eye, no_filter=True))
    assert {sample.columns["laterality"] for sample in samples} == {eye}
    pixels = np.stack([sample.decode_image() for sample in samples])
    images = ImageBatch(torch.from_numpy(pixels), torch.tensor([*map(infer_aperture, pixels)]))
    assert (sign * measure_acquisition(images).disc_positions[:, 0] > 0.25).all()


def test_soft_labels_and_laterality_reach_every_output(permissive_model, tmp_path):
    generated = generate(model=permissive_model, n=5, eye="left", no_filter=True)
    filtered = filter_set(generated["path"], model=permissive_model)
    rows = [sample.columns for sample in read_set_samples(filtered)]
    soft_labels = [row["expected_grade"] for row in rows]
    errors = [abs(row["expected_grade"] - row["severity"]) for row in rows]
    assert errors == pytest.approx([row["grade_error"] for row in rows], abs=1e-5)
    unfiltered = [sample.columns["expected_grade"] for sample in read_set_samples(generated)]
    assert unfiltered == pytest.approx(soft_labels, abs=0.1)

    for shard_format in ("parquet", "webdataset"):
        published = publish(generated["path"], format=shard_format, dry_run=True)
        loaded = datasets.load_dataset(published["path"], split="train", streaming=True)
        columns = [row.get("json", row) for row in loaded]
        assert [(c["expected_grade"], c["laterality"]) for c in columns] == [
            (soft_label, "left") for soft_label in unfiltered
        ]
        assert "`expected_grade`" in read_card(published) and "`laterality`" in read_card(published)
    with Path(export(filtered["path"], out=tmp_path / "png")["path"], "labels.csv").open() as file:
        exported = [(float(r["expected_grade"]), r["laterality"]) for r in csv.DictReader(file)]
    assert sorted(exported) == sorted((soft_label, "left") for soft_label in soft_labels)


def simulate_dry_run(monkeypatch, candidate_seconds, count, accept_every):
    """Return the estimated and the elapsed seconds, on a clock that only sampling advances."""
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(dry_run, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))

    def generate_images(requests):
        clock.seconds += candidate_seconds * len(requests)
        pixels = torch.zeros(len(requests), 8, 8, 3, dtype=torch.uint8)
        return ImageBatch(pixels, torch.ones(len(requests), 4))

    outcomes = cycle([["grade"]] * (min(accept_every, 1000) - 1) + [[]])
    pipeline = SimpleNamespace(apply=lambda _, x: [FilterDecision({}, next(outcomes)) for _ in x])
    labeller = MaskLabeller(SimpleNamespace(recipe=None), None, None)
    sampler = RejectionSampler(generate_images, pipeline, 0, 16, lambda images: images, labeller)
    layout = SetLayout({"train": count}, paired=False, graded=True, classes=ICDR)
    estimate = dry_run.estimate_cost(sampler, np.zeros(count), layout, select_device(), 1)
    return 60 * estimate["minutes"], clock.seconds


@pytest.mark.parametrize(
    ("candidate_seconds", "count", "accept_every"),
    [(0.13, 100, 3), (0.13, 1000, 3), (0.13, 10**6, 3), (0.002, 10_000, 2), (30, 100, 1)],
)
def test_a_dry_run_is_short_and_accurate(monkeypatch, candidate_seconds, count, accept_every):
    estimated, elapsed = simulate_dry_run(monkeypatch, candidate_seconds, count, accept_every)
    actual = candidate_seconds * count * accept_every
    assert estimated == pytest.approx(actual, rel=0.15)
    assert elapsed <= max(4, actual / 20)


def test_a_dry_run_reports_a_low_acceptance_rate(monkeypatch):
    with pytest.raises(LowAcceptanceRateError):
        simulate_dry_run(monkeypatch, 0.1, 100, accept_every=10**6)
