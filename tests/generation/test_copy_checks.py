"""No sequence of ordinary commands makes a set that holds a real eye publishable."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image
from procedural_fundus import write_graded_directory
from set_helpers import read_card, read_set_samples

from synthfundus import UserError, evaluate, generate, prepare
from synthfundus import filter as filter_set
from synthfundus.publishing.release_checks import check_set
from synthfundus.storage.checksums import compute_checksum
from synthfundus.storage.manifests import DataManifest, ModelManifest, SetManifest
from synthfundus.storage.outputs import read_manifest, write_manifest
from synthfundus.storage.shards import read_samples

STORED_DIRECTORY = Path(__file__).parents[1] / "stored/1"
KEEP_ALL = {
    "limits": dict.fromkeys(("grade", "discriminator", "distance"), 1e9),
    "no_balance": True,
}


def list_objections(result):
    directory = Path(result["path"])
    return " ".join(check_set(directory, read_manifest(directory, SetManifest)))


def write_real_with_copy(directory, sample, count_per_grade=2):
    """Write real photographs, of which one is the original of the generated `sample`."""
    write_graded_directory(directory / "train", [count_per_grade] * 5, first_seed=90_000)
    image = Image.fromarray(sample.decode_image()).resize((128, 128), Image.BICUBIC)
    image.save(directory / f"train/{sample.label}/original.png")
    return directory


@pytest.fixture
def set_with_copy(model, tmp_path):
    """A format 2 set, and real photographs that its row 2 copies."""
    external = write_graded_directory(tmp_path / "external", [2] * 5, first_seed=80_000)
    unrelated = write_graded_directory(tmp_path / "unrelated", [1] * 5, first_seed=70_000)
    result = filter_set(external, model=model, real=unrelated, **KEEP_ALL)
    return result, write_real_with_copy(tmp_path / "real", read_set_samples(result)[2])


def test_a_finding_blocks_publication_until_the_copies_are_gone(set_with_copy, model):
    result, real = set_with_copy
    copy = read_set_samples(result)[2]
    filtered_earlier = filter_set(result["path"], model=model, **KEEP_ALL)
    assert not list_objections(result)
    reports = [evaluate(result["path"], real=real, extractor="untrained") for _ in range(2)]
    assert reports[0]["path"] == reports[1]["path"]
    [finding] = read_manifest(Path(result["path"]), SetManifest).copy_findings
    assert 2 in finding.rows

    Path(result["path"], "results.json").unlink()
    assert "`evaluate` found copies" in list_objections(result)
    filtered = filter_set(result["path"], model=model, **KEEP_ALL)
    assert filtered["path"] != filtered_earlier["path"]
    assert sum(filtered["rejections"]["known_copy"]) == len(finding.rows)
    assert copy.png not in [sample.png for sample in read_set_samples(filtered)]
    assert not list_objections(filtered)


def test_a_format_1_finding_is_inherited_until_the_same_photographs_remove_it(tmp_path):
    result = {"path": shutil.copytree(STORED_DIRECTORY / "set", tmp_path / "set")}
    real = write_real_with_copy(tmp_path / "real", read_set_samples(result)[2])
    run = {"verdict": "Do not use", "warnings": [], "copies": True, "extractor": "untrained"}
    run |= {"real_count": 11, "sources": ["Source 1"], "figures": {}}
    (result["path"] / "results.json").write_text(json.dumps({"evaluate": {"0" * 16: run}}))
    assert "to locate them" in list_objections(result)
    assert read_manifest(result["path"], SetManifest).failed_evaluation

    options = {"model": STORED_DIRECTORY / "model", **KEEP_ALL}
    inheriting = filter_set(result["path"], **options)
    unrelated = write_graded_directory(tmp_path / "unrelated", [3] * 5, first_seed=70_000)
    assert "found copies" in list_objections(
        filter_set(inheriting["path"], real=unrelated, **options)
    )
    cleaned = filter_set(inheriting["path"], real=real, **options)
    assert cleaned["count"] < inheriting["count"] and not list_objections(cleaned)


def test_a_finding_that_cannot_be_recorded_is_an_error(set_with_copy, monkeypatch):
    def fail_to_write(*_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("synthfundus.generation.results.write_manifest", fail_to_write)
    result, real = set_with_copy
    with pytest.raises(UserError, match=r"copies of real eyes.*make it writable"):
        evaluate(result["path"], real=real, extractor="untrained")


def test_real_photographs_are_not_filtered_into_a_set(model, data, tmp_path):
    real = tmp_path / "real"
    write_graded_directory(real / "train", [1] * 5, first_seed=90_000)
    write_graded_directory(real / "test", [1] * 5, first_seed=100_000)
    for part in (real, real / "train"):
        with pytest.raises(UserError, match="holds real photographs"):
            filter_set(real, model=model, real=part, **KEEP_ALL)

    duplicate = shutil.copytree(real, tmp_path / "duplicate")
    unlabelled = tmp_path / "unlabelled"
    unlabelled.mkdir()
    for number, path in enumerate(real.rglob("*.jpg")):
        shutil.copy(path, unlabelled / f"eye{number}.jpg")
    prepared = prepare(real, size=64)["path"]
    assert len([*read_samples(Path(prepared).glob("data/test-*"))]) == 5
    for named in (real, unlabelled, prepared):
        with pytest.raises(
            UserError, match=r"None of the 10 images .* `copies` filter rejected 10"
        ):
            filter_set(duplicate, model=model, real=named, **KEEP_ALL)


def test_only_a_published_models_own_photographs_clear_its_sets(model, data, tmp_path):
    manifest = read_manifest(model, ModelManifest)
    assert manifest.data.source_digest == read_manifest(data, DataManifest).source_digest
    # Stand in for a model that was trained on `photos` and published, without training one.
    photos = write_graded_directory(tmp_path / "photos", [2] * 5, first_seed=90_000)
    digest = read_manifest(Path(prepare(photos, size=64)["path"]), DataManifest).source_digest
    counts = {"training_counts": [1] * 5, "validation_counts": [1] * 5}
    training_data = manifest.data.model_copy(update={"source_digest": digest, **counts})
    published = shutil.copytree(model, tmp_path / "published")
    (published / "copy_index.safetensors").unlink()
    files = {name: value for name, value in manifest.files.items() if "copy_index" not in name}
    write_manifest(published, manifest.model_copy(update={"files": files, "data": training_data}))
    generated = generate(model=published, n=5, no_filter=True)["path"]

    unrelated = write_graded_directory(tmp_path / "unrelated", [3] * 5, first_seed=70_000)
    unverified = filter_set(generated, model=published, real=unrelated, **KEEP_ALL)
    assert "unchecked for copies" in list_objections(unverified)
    assert "not verified" in read_card(unverified) and not unverified["checked_for_copies"]
    for real in (photos.rename(tmp_path / "moved"), prepare(tmp_path / "moved", size=96)["path"]):
        verified = filter_set(generated, model=published, real=real, **KEEP_ALL)
        assert verified["checked_for_copies"] and not list_objections(verified)
    assert not list_objections(
        filter_set(verified["path"], model=published, real=unrelated, **KEEP_ALL)
    )
    published_text = Path(verified["path"], "manifest.json").read_text()
    assert not any(
        compute_checksum(p) in published_text for p in (tmp_path / "moved").rglob("*.jpg")
    )
