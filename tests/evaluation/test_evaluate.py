import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter, ImageOps
from procedural_fundus import render_photograph, save_photograph, write_graded_directory

from synthfundus import UserError, evaluate, generate, prepare, publish
from synthfundus import filter as filter_set
from synthfundus.evaluation.verdict import determine_verdict
from synthfundus.features.extractor import FeatureExtractor
from synthfundus.storage import shards

IMAGES_PER_GRADE = 24


def run_evaluate(images, real, **options):
    return evaluate(images, real=real, extractor="untrained", **options)


def get_codes(report, level=None):
    return {entry["code"] for entry in report["warnings"] if level in (None, entry["level"])}


def write_procedural_set(directory, render):
    """Write new samples of the real data's distribution, as a perfect model would."""
    for index in range(5 * IMAGES_PER_GRADE):
        (directory / str(index % 5)).mkdir(parents=True, exist_ok=True)
        render(50_000 + index, index % 5).save(directory / f"{index % 5}/{index}.jpg", quality=95)
    return directory


def test_clean_set_matches_baseline_without_warnings(data, tmp_path):
    report = run_evaluate(write_procedural_set(tmp_path / "set", render_photograph), data)
    assert (report["level"], report["warnings"]) == ("sound", [])
    overall = report["realism"]["all"]
    assert overall["kid"]["interval"][0] < overall["kid"]["floor"] < overall["kid"]["interval"][1]
    assert overall["fid"]["value"] is None
    assert overall["fid"]["reason"] == "needs 200 generated images, and there are 120"
    html = Path(report["path"], "report.html").read_text()
    assert html.count('data-title="Recall') == 6 and "not measurable" not in html.lower()
    assert min(report["grades"][side]["qwk"] for side in ("set", "real")) > 0.7
    assert np.sum(report["grades"]["set"]["confusion"], 1).tolist() == [IMAGES_PER_GRADE] * 5


@pytest.mark.parametrize(
    ("code", "render"),
    [
        ("blurred", lambda s, g: render_photograph(s, g).filter(ImageFilter.GaussianBlur(2))),
        ("labels", lambda s, g: render_photograph(s, s // 5 % 5)),
        (
            "repeats",
            lambda s, g: (
                ImageOps.mirror(p) if (p := render_photograph(50_000 + s % 10, g)) and s % 3 else p
            ),
        ),
    ],
)
def test_corrupted_set_raises_the_matching_warning(data, tmp_path, code, render):
    report = run_evaluate(write_procedural_set(tmp_path / "set", render), data)
    assert report["level"] == "fault"
    # Blur also hides the lesions, so a `labels` fault is acceptable too.
    assert {code} <= get_codes(report, "fault") <= {code, "labels" if code == "blurred" else code}
    assert report["repeats"]["distinct"] == (10 if code == "repeats" else 5 * IMAGES_PER_GRADE)


def test_single_grade_set_is_checked_without_qwk(data, tmp_path):
    for seed in range(40):
        save_photograph(tmp_path / f"set/0/{seed}.jpg", 50_000 + seed, 4 * (seed % 2))
    report = run_evaluate(tmp_path / "set", data)
    assert report["grades"]["set"]["qwk"] is None
    assert get_codes(report, "fault") == {"labels"}


def test_raw_training_data_is_recognized_and_export_is_readable(model, photos):
    generated = generate(model=model, n=5, no_filter=True)
    export = publish(dry_run=True)["path"]
    reports = [run_evaluate(images, photos) for images in (generated["path"], export)]
    assert reports[0]["real"]["trained_the_model"]
    assert reports[0]["grades"] == reports[1]["grades"]
    with pytest.raises(UserError, match="no prepared data set"):
        run_evaluate(export, None)


def test_injected_copies_are_identified_and_ranked_first(data, tmp_path):
    directory = write_procedural_set(tmp_path / "set", render_photograph)
    originals = list(shards.read_samples([data / "data/train-00000.parquet"]))[:3]
    for index, sample in enumerate(originals):
        copy = ImageOps.mirror(Image.fromarray(sample.decode_image())).rotate(6, Image.BICUBIC)
        copy.save(directory / f"{sample.label}/copy{index}.jpg")
    report = run_evaluate(directory, data)
    assert get_codes(report) == {"copies"}
    nearest = json.loads(Path(report["path"], "report.json").read_text())["nearest"]
    assert len(nearest) == 5 * IMAGES_PER_GRADE + 3
    assert nearest == sorted(nearest, key=lambda neighbor: -neighbor["similarity"])
    matches = {
        neighbor["image"][2:]: (neighbor["real_file"], neighbor["mirrored"])
        for neighbor in nearest[:3]
    }
    assert matches == {f"copy{n}.jpg": (s.columns["file"], True) for n, s in enumerate(originals)}


def test_set_with_detected_copies_is_not_publishable(model, tmp_path):
    generated = Path(generate(model=model, n=5 * IMAGES_PER_GRADE, no_filter=True)["path"])
    assert publish(generated, dry_run=True)["objections"] == []
    real = write_procedural_set(tmp_path / "real", render_photograph)
    for index, sample in enumerate(shards.read_samples([generated / "data/train-00000.parquet"])):
        if index < 10:
            Image.fromarray(sample.decode_image()).save(real / f"{sample.label}/same{index}.png")
    assert "copies" in get_codes(run_evaluate(generated, real))
    with pytest.raises(UserError, match="`evaluate` found copies"):
        publish(generated)


def test_grade_dependent_tint_is_a_shortcut(data, tmp_path):
    def render_tinted(seed, grade):
        pixels = np.asarray(render_photograph(seed, grade)) * [1, 1, 0.5 + 0.3 * grade]
        return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))

    report = run_evaluate(write_procedural_set(tmp_path / "set", render_tinted), data)
    assert "shortcut" in get_codes(report)
    assert report["shortcut"]["set"]["qwk"] > report["shortcut"]["real"]["qwk"] + 0.3


@pytest.mark.slow
def test_grade_dependent_blur_raises_haze_warning(data, tmp_path):
    def measure_haze(name, radius):
        def render_blurred_healthy(seed, grade):
            return render_photograph(seed, 0).filter(ImageFilter.GaussianBlur(radius * grade))

        report = run_evaluate(write_procedural_set(tmp_path / name, render_blurred_healthy), data)
        estimate = report["haze"]["set"]
        report["haze"]["real"] = {"qwk": 0.3, "interval": [0.2, 0.4]}
        return estimate["qwk"], "haze" in get_codes(determine_verdict(report))

    (clear, warned), (hazy, warned_of_haze) = measure_haze("clear", 0), measure_haze("hazy", 1)
    assert clear < 0.3 < 0.7 < hazy and (warned, warned_of_haze) == (False, True)


def test_html_is_self_contained_escaped_and_not_publishable(photos, tmp_path):
    second = write_graded_directory(tmp_path / "second", [12] * 5, first_seed=20_000)
    real = prepare(photos, second, size=64, terms="<script>alert(1)</script>")["path"]
    directory = tmp_path / "<b>set"
    for seed in range(4):
        save_photograph(directory / f"3/<img src=x onerror={seed}>.jpg", 60_000 + seed, 3)
    (directory / "3/broken.png").write_text("not an image")
    report = run_evaluate(directory, real)
    assert {"too_few", "skipped"} <= get_codes(report)
    assert sorted(sum(entry["counts"]) for entry in report["sources"].values()) == [60, 252]
    html = Path(report["path"], "report.html").read_text()
    assert not re.search(r"<script|<b>set|<img src=x|https?:", html)
    assert html.count('src="data:image/jpeg') == html.count("<img") == 12
    assert html.index(report["verdict"]) < html.index("<table")
    with pytest.raises(UserError, match="real photographs"):
        publish(report["path"])


def test_real_features_are_cached_and_test_split_is_not_read(model, data, monkeypatch):
    first, second = (generate(model=model, n=n, no_filter=True)["path"] for n in (6, 7))
    opened, extracted, open_shard, extract = (
        [],
        [],
        shards.pq.ParquetFile,
        FeatureExtractor.__call__,
    )
    monkeypatch.setattr(shards.pq, "ParquetFile", lambda p: opened.append(p.name) or open_shard(p))
    monkeypatch.setattr(
        FeatureExtractor, "__call__", lambda e, i: extracted.extend(i.apertures) or extract(e, i)
    )
    reports = [run_evaluate(images, data) for images in (first, second, second)]
    assert len(extracted) == reports[0]["real"]["count"] + 6 + 7
    assert {name.split("-")[0] for name in opened} == {"train", "validation"}
    assert reports[1] == reports[2]


def test_reference_defaults_to_the_training_data(model, data, workspace, tmp_path):
    shutil.copytree(data, workspace / "data/copied")
    other = prepare(write_graded_directory(tmp_path / "other", [12] * 5, 20_000), size=64)["path"]
    generate(model=model, n=5, no_filter=True)
    assert evaluate(extractor="untrained")["real"]["name"] == "copied"
    assert "other_data" in get_codes(run_evaluate(None, other))


def test_grader_cannot_judge_a_set_that_it_filtered(model, data):
    unfiltered = generate(model=model, n=20, no_filter=True)["path"]
    report = run_evaluate(unfiltered, data, judge=model)
    assert "CORAL" in report["grades"]["judge"]
    assert report["grades"]["real"]["qwk"] > 0.85
    limits = dict.fromkeys(("grade", "discriminator", "distance"), 1e9)
    with pytest.raises(UserError, match="filtered this set, so it cannot judge it"):
        run_evaluate(filter_set(unfiltered, model=model, limits=limits)["path"], data, judge=model)


def test_real_data_as_set_and_failed_download_raise(model, data, hub):
    with pytest.raises(UserError, match="is a prepared data set"):
        run_evaluate(data, data)
    with pytest.raises(UserError, match="--extractor untrained"):
        evaluate(generate(model=model, n=1, no_filter=True)["path"], real=data)
