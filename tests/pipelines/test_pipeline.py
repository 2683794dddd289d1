import io
import pickle
import runpy
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from procedural_fundus import render_fundus

from synthfundus import FundusPipeline, UserError, counterfactual, generate, prepare


@pytest.fixture(scope="module")
def pipeline(model):
    return FundusPipeline.from_pretrained(model)


@pytest.fixture(scope="module")
def pair_pipeline(pair_model):
    return FundusPipeline.from_pretrained({"path": str(pair_model)}).to("cpu")


def read_rows(result):
    return pq.read_table(sorted(Path(result["path"]).glob("data/*.parquet"))).to_pylist()


def decode_column(rows, column):
    return np.stack([Image.open(io.BytesIO(row[column]["bytes"])) for row in rows])


@pytest.mark.parametrize(
    ("is_filtered", "arguments", "options"),
    [
        (True, {"grade": "severe", "num_images": 3}, {"stage": 3, "n": 3}),
        (False, {"num_images": 7, "eye": "left"}, {"n": 7, "eye": "left"}),
        (False, {"grade": range(5), "num_inference_steps": 2}, {"n": 5, "steps": 2}),
    ],
)
def test_seed_gives_the_images_of_generate(model, workspace, is_filtered, arguments, options):
    model = "starter" if is_filtered else model  # The smoke model rarely passes its own filters.
    output = FundusPipeline.from_pretrained(model)(seed=4, no_filter=not is_filtered, **arguments)
    assert not workspace.exists()
    rows = read_rows(generate(model=model, seed=4, no_filter=not is_filtered, **options))
    assert np.array_equal(np.stack(output.images), decode_column(rows, "image"))
    assert output.grades == [row["label"] for row in rows]
    assert output.masks is None and ("grade_error" in output.scores) == is_filtered
    for column, scores in output.scores.items():
        assert scores == pytest.approx([row[column] for row in rows], abs=1e-3)


def test_pairs_equal_those_of_generate(pair_pipeline, pair_model):
    options = {"seed": 1, "pairs": True, "size": 128, "no_filter": True}
    output = pair_pipeline(2, 2, **options)
    rows = read_rows(generate(model=pair_model, stage=2, n=2, **options))
    assert np.array_equal(np.stack(output.images), decode_column(rows, "image"))
    assert np.array_equal(np.stack(output.masks), decode_column(rows, "mask"))
    assert pair_pipeline(2, 2, output_type="pt", **options).masks.shape == (2, 1, 128, 128)


def test_output_types_hold_the_same_images(pipeline):
    pil, array, tensor = (
        pipeline([0, 2.5], 2, seed=0, no_filter=True, output_type=name)
        for name in ("pil", "np", "pt")
    )
    assert (pil.severities, pil.grades) == ([0, 0, 2.5, 2.5], [0, 0, 3, 3])
    assert array.images.dtype == np.float32
    assert np.allclose(array.images, np.stack(pil.images) / 255)
    assert torch.equal(tensor.images, torch.from_numpy(array.images).permute(0, 3, 1, 2))


def test_default_seed_is_random_and_recorded(pipeline):
    first, second = pipeline(1, no_filter=True), pipeline(1, no_filter=True)
    assert first.images != second.images
    assert pickle.loads(pickle.dumps(pipeline))(1, seed=first.seed, no_filter=True) == first


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grade": 7}, "grade 7"),
        ({"grade": []}, "grade must hold"),
        ({"grade": {"a": 1}}, "grade must be"),
        ({"num_images": 0}, "num_images .* got 0"),
        ({"num_images": "3"}, "num_images must be an integer"),
        ({"output_type": "jpeg"}, "output_type .* 'jpeg'"),
        ({"size": 0}, "^size .* got 0"),
        ({"batch_size": 0}, "batch_size .* got 0"),
        ({"num_inference_steps": 0}, "num_inference_steps .*0"),
        ({"guidance_scale": -1}, "guidance_scale .*-1"),
        ({"pairs": True}, "vessel masks"),
    ],
)
def test_invalid_argument_is_named(pipeline, arguments, message):
    with pytest.raises(UserError, match=message):
        pipeline(**arguments)


def test_crop_equals_that_of_prepare(pipeline, photos, tmp_path):
    source = tmp_path / "source/0"
    source.mkdir(parents=True)
    photograph = Image.open(min(path for path in photos.rglob("*") if path.is_file()))
    photograph.save(source / "a.png")
    rows = read_rows(prepare(source.parent, size=96))
    for image in (photograph, source / "a.png"):
        crops = pipeline.crop_images(image, size=96)
        assert np.array_equal(np.stack(crops), decode_column(rows, "image"))
    with pytest.raises(UserError, match="Image 1 is unusable"):
        pipeline.crop_images([photograph, photograph.convert("L")])


def test_predicted_grades_order_photographs(pipeline):
    images = [render_fundus(9000 + n, 4 * (n % 2), 128) for n in range(8)]
    grades = np.array(pipeline.predict_grades(images))
    assert grades[1::2].mean() > grades[::2].mean() + 1


def test_segmentation_is_aligned_with_the_photograph(pipeline, pair_pipeline):
    pixels = np.pad(render_fundus(9000, 0, 128), ((4, 8), (40, 10), (0, 0)))
    [mask] = pair_pipeline.segment_vessels(Image.fromarray(pixels))
    is_vessel, green = np.asarray(mask) == 255, pixels[..., 1].astype(float)
    assert is_vessel.shape == green.shape and 0.01 < is_vessel.mean() < 0.3
    shifts = [(y, x) for y in range(-3, 4) for x in range(-3, 4)]
    darkest = min(shifts, key=lambda shift: green[np.roll(is_vessel, shift, (0, 1))].mean())
    assert darkest == (0, 0)
    with pytest.raises(UserError, match="no vessel segmenter"):
        pipeline.segment_vessels(Image.fromarray(pixels))


def test_counterfactuals_equal_those_of_the_command(pipeline, model, tmp_path):
    photograph = render_fundus(9000, 0, 128)
    photograph.save(tmp_path / "eye.png")
    output = pipeline.generate_counterfactuals(photograph, source_grade=0, seed=3)
    result = counterfactual(tmp_path / "eye.png", model=model, stage=0, seed=3)
    assert np.array_equal(output.images[4], Image.open(Path(result["path"], "grade_4.png")))
    assert output.scores["predicted_grade"] == result["scores"]


def test_saved_model_has_no_copy_index_and_loads(pipeline, tmp_path, workspace):
    pipeline.save_pretrained(tmp_path / "saved", copy_sample=2)
    assert not (tmp_path / "saved/copy_index.safetensors").exists() and not workspace.exists()
    assert len(FundusPipeline.from_pretrained(tmp_path / "saved")(no_filter=True).images) == 1
    with pytest.raises(UserError):
        pipeline.save_pretrained(pipeline.model_directory, copy_sample=2)
    assert (pipeline.model_directory / "copy_index.safetensors").exists()


def test_push_to_hub_applies_the_release_checks(pipeline, hub, workspace):
    repo_id = "researcher/pipeline"
    with pytest.raises(UserError, match=r"licen[cs]e"):
        pipeline.push_to_hub(repo_id, private=False, copy_sample=2)
    assert not hub.repos
    assert pipeline.push_to_hub(repo_id, copy_sample=2) == f"{hub.url}/{repo_id}"
    assert hub.repos[repo_id].private
    assert "copy_index.safetensors" not in hub.repos[repo_id].get_files()
    assert FundusPipeline.from_pretrained(repo_id)(3, no_filter=True).grades == [3]
    assert not workspace.exists()


def test_example_trains_a_classifier_on_the_starters_stream(monkeypatch, capsys, workspace):
    monkeypatch.setattr(sys, "argv", ["stream_classifier.py", "starter", "5"])
    namespace = runpy.run_path(Path(__file__).parents[2] / "examples/stream_classifier.py")
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 2 and np.isfinite(losses).all()
    assert namespace["optimizer"].state and not workspace.exists()
