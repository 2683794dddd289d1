import itertools

import datasets
import numpy as np
import pytest
from PIL import Image
from procedural_fundus import render_fundus
from set_helpers import copy_with_thresholds, read_set_samples

from synthfundus import UserError, generate, prepare, train
from synthfundus.generation import planning
from synthfundus.model.generator import ImageGenerator
from synthfundus.storage.manifests import DataManifest, ModelManifest, SetManifest
from synthfundus.storage.outputs import read_manifest

pytestmark = pytest.mark.usefixtures("small_shards")


@pytest.fixture(scope="module")
def strict_model(model, tmp_path_factory):
    """A model that rejects about half of its candidates."""
    directory = tmp_path_factory.mktemp("choosy")
    unfiltered = generate(model=copy_with_thresholds(model, directory / "lax"), n=50)
    limit = np.median(
        [sample.columns["copy_similarity"] for sample in read_set_samples(unfiltered)]
    )
    return copy_with_thresholds(model, directory / "model", copies=limit + 1e-4)


@pytest.mark.cuda
def test_n_counts_accepted_images_and_balance_survives_the_filters(strict_model):
    result = generate(model=strict_model, n=22)
    assert result["counts"] == [5, 5, 4, 4, 4]
    rejected = np.array(result["rejections"]["copies"])
    assert rejected.sum() > 5
    assert (result["candidates"] - rejected).tolist() == result["counts"]
    loaded = datasets.load_dataset(result["path"], split="train")
    assert list(loaded["label"]) == [row % 5 for row in range(22)]
    assert loaded.features["label"].int2str(3) == "severe"
    assert loaded[0]["image"].size == (64, 64)
    assert (
        max(loaded["copy_similarity"])
        <= read_manifest(strict_model, ModelManifest).thresholds["copies"]
    )
    assert {"grade_error", "synthetic_logit", "feature_distance"} < set(loaded.column_names)
    assert len(set(loaded["seed"])) == 22


@pytest.mark.parametrize(("stage", "severity", "label"), [("severe", 3, 3), ("2.5", 2.5, 3)])
def test_a_stage_by_name_or_fraction(model, stage, severity, label):
    samples = read_set_samples(generate(model=model, stage=stage, n=3, no_filter=True))
    assert [(sample.label, sample.columns["severity"]) for sample in samples] == [
        (label, severity)
    ] * 3


def test_top_up_generates_every_grade_equally(model, data, photos):
    for real in (data, photos):
        assert generate(model=model, top_up=real, no_filter=True)["counts"] == [16] * 5


def test_an_image_depends_on_its_seed_and_row_alone(strict_model, tmp_path):
    first = read_set_samples(generate(model=strict_model, n=11))
    other = read_set_samples(generate(model=strict_model, n=17, batch_size=3))
    for a, b in zip(first, other, strict=False):
        assert a.columns["seed"] == b.columns["seed"]
        assert np.abs(a.decode_image().astype(int) - b.decode_image()).mean() < 0.5
    reseeded = read_set_samples(generate(model=strict_model, n=11, seed=1))
    assert not {sample.png for sample in first} & {sample.png for sample in reseeded}


def test_an_interrupted_run_resumes_to_the_same_bytes(strict_model, tmp_path, monkeypatch, capsys):
    options = {"model": strict_model, "n": 40, "out": tmp_path / "interrupted"}
    uninterrupted = generate(**options | {"out": tmp_path / "uninterrupted"})
    counter, call = itertools.count(), ImageGenerator.__call__

    def stop_midway(generator, requests):
        if [next(counter) for _ in requests][-1] > sum(uninterrupted["candidates"]) * 0.8:
            raise KeyboardInterrupt
        return call(generator, requests)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ImageGenerator, "__call__", stop_midway)
        generate(**options)
    with pytest.raises(FileNotFoundError):
        datasets.load_dataset(str(tmp_path / "interrupted"), split="train")
    with pytest.raises(UserError, match="other settings"):
        generate(**options, guidance=1.5)
    next((tmp_path / "interrupted").rglob("train-00000.parquet")).write_bytes(b"damaged")
    generate(**options)
    assert "Resuming with" in capsys.readouterr().err
    assert read_manifest(tmp_path / "interrupted", SetManifest) == read_manifest(
        tmp_path / "uninterrupted", SetManifest
    )


@pytest.fixture
def small_candidate_budget(monkeypatch):
    monkeypatch.setattr("synthfundus.generation.rejection_sampling._INITIAL_CANDIDATE_BUDGET", 16)


@pytest.mark.usefixtures("small_candidate_budget")
def test_a_low_acceptance_rate_stops_the_run_and_names_the_filter(model, tmp_path):
    strict = copy_with_thresholds(model, tmp_path / "strict", distance=0)
    with pytest.raises(
        UserError, match=r"stage 3 is 0% \(0 of 16 .* `distance` filter .* --no-filter"
    ):
        generate(model=strict, stage=3, n=8, out=tmp_path / "set")
    assert generate(model=strict, stage=3, n=8, no_filter=True, out=tmp_path / "set")["count"] == 8


@pytest.mark.usefixtures("small_candidate_budget")
def test_no_filter_keeps_the_copy_check(model, tmp_path):
    with pytest.raises(UserError, match="repeats its training images"):
        generate(
            model=copy_with_thresholds(model, tmp_path / "m", copies=-1),
            n=8,
            stage=0,
            no_filter=True,
        )


def test_color_and_aperture_do_not_leak_the_grade(tmp_path):
    for seed in range(120):
        grade = seed % 5
        pixels = np.asarray(render_fundus(seed, grade)) * [1, 1, 0.4 + 0.3 * grade]
        path = tmp_path / "eyes" / str(grade) / f"{seed}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)[12 * (grade > 1) :]).save(path)
    real = prepare(tmp_path / "eyes", size=64)
    # Colour and aperture are sampled outside the networks, so these need almost no training.
    names = "autoencoder", "grader", "denoiser", "discriminator"
    settings = {f"{name}.schedule.steps": 2 for name in names} | {"student": None}
    model = train(real["path"], recipe="smoke", settings=settings)["path"]

    def compute_grade_correlations(samples):
        images, grades = [s.decode_image() for s in samples], [s.label for s in samples]
        blue_means = [image[16:48, 16:48, 2].mean() for image in images]
        is_cropped = [not image[2].any() for image in images]
        return np.abs([np.corrcoef(cue, grades)[0, 1] for cue in (blue_means, is_cropped)])

    assert compute_grade_correlations(read_set_samples(real, DataManifest)).min() > 0.7
    assert (
        compute_grade_correlations(
            read_set_samples(generate(model=model, n=400, no_filter=True))
        ).max()
        < 0.2
    )


def test_a_retry_keeps_the_acquisition_parameters_and_changes_the_noise():
    first, retry = (planning.build_request(0, 7, 3.0, attempt) for attempt in (0, 5))
    assert first.acquisition_seed == retry.acquisition_seed
    assert first.noise_seed != retry.noise_seed


def test_top_up_covers_exactly_the_grades_of_the_real_data():
    assert planning.compute_top_up_quotas([1970, 0, 640, 107, 22]) == dict.fromkeys(
        [0, 2, 3, 4], 493
    )
    with pytest.raises(UserError, match="graded training images"):
        planning.compute_top_up_quotas([0] * 5)
