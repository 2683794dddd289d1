"""Vessel masks: their encodings, their pairing with photographs, and their validation."""

import gzip
import io
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from prepared_data import discover_grades, read_rejection_reasons, read_samples_by_file, write_files
from procedural_fundus import render_pair, save_pair, save_photograph, write_pair_directory

from synthfundus import UserError, prepare
from synthfundus.benchmarks.segmentation.vessels import VesselTarget
from synthfundus.datasets.images import DecodedImage
from synthfundus.ingest.discovery import discover_records
from synthfundus.ingest.mask_io import binarize_mask
from synthfundus.ingest.mask_pairing import pair_masks
from synthfundus.ingest.records import VesselAnnotation
from synthfundus.runtime.device import select_device
from synthfundus.runtime.seeding import fork_seeded_rng
from synthfundus.storage.png import decode_png
from synthfundus.storage.recipe_files import load_recipe
from synthfundus.tasks.components.segmenter import SegmenterTask
from synthfundus.transforms.batch import undo_fov_crop

MASK = render_pair(1)[1]


def encode_mask(background, vessel, dtype=np.uint8):
    mask = MASK[..., None] if np.ndim(vessel) else MASK
    return Image.fromarray(np.where(mask, vessel, background).astype(dtype))


def encode_with_palette(*colors):
    image = encode_mask(0, 1).convert("P")
    image.putpalette([value for color in colors for value in color])
    return image


def encode_anti_aliased():
    edges = np.roll(MASK, 1, 0) | np.roll(MASK, 1, 1)
    values = np.random.default_rng(0).integers(0, 110, MASK.shape)
    return Image.fromarray(np.where(MASK, 255 - values, edges * values).astype(np.uint8))


def save_spot_mask(path):
    mask = Image.new("L", (176, 156))
    for center in ((90, 70), (60, 90), (120, 50)):
        ImageDraw.Draw(mask).circle(center, 2, 255)
    mask.save(path)


ENCODINGS = {
    "grey.png": lambda: encode_mask(0, 255),
    "one_bit.png": lambda: Image.fromarray(MASK),
    "near_black.gif": lambda: encode_with_palette((4, 2, 4), (252, 254, 252)),
    "red_palette.png": lambda: encode_with_palette((0, 0, 0), (128, 0, 0)),
    "zero_one.png": lambda: encode_mask(0, 1),
    "class_ids.png": lambda: Image.fromarray((MASK * (1 + np.arange(176) % 3)).astype("u1")),
    "rgb.png": lambda: encode_mask(0, [255, 255, 255]),
    "blue.png": lambda: encode_mask(0, [0, 0, 255]),
    "opaque.png": lambda: encode_mask([0, 0, 0, 255], [255, 255, 255, 255]),
    "alpha_only.png": lambda: encode_mask([255, 255, 255, 0], [255, 255, 255, 255]),
    "black_on_transparent.png": lambda: encode_mask([0, 0, 0, 0], [0, 0, 0, 255]),
    "inverted.png": lambda: encode_mask(255, 0),
    "anti_aliased.png": encode_anti_aliased,
    "sixteen_bit.png": lambda: encode_mask(0, 65535, np.uint16),
    "float.tif": lambda: encode_mask(0, 1, np.float32),
    "lossy.jpg": lambda: encode_mask(0, 255),
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_every_encoding_gives_the_same_mask(name, tmp_path):
    ENCODINGS[name]().save(tmp_path / name, quality=95)
    assert np.array_equal(binarize_mask(Image.open(tmp_path / name)), MASK)


@pytest.mark.parametrize(
    ("image", "mask", "other_images"),
    [
        ("images/a.jpg", "masks/a.png", []),
        ("a.jpg", "a_mask.png", ["b.jpg"]),
        ("IMG/A.JPG", "GT/a.png", []),
        ("img01.png", "mask01.png", ["img02.png"]),
        ("Original/1_A.png", "Ground truth/1_A.png", ["Original/1_D.png"]),
        ("train/image/1.png", "train/label/1.png", ["test/image/1.png"]),
        ("images/train/1.png", "annotations/train/1.png", ["images/val/1.png"]),
        ("train_images/1.png", "train_masks/1.png", ["test_images/1.png"]),
        ("case7/image.png", "case7/vessels.png", ["case8/image.png"]),
        ("vessels/1.png", "vessels/1_seg.png", ["vessels/2.png"]),
        ("x/images/1.png", "x/masks/1.png", ["y/images/1.png"]),
        ("3/a.jpg", "masks/a.png", ["2/b.jpg"]),
        ("imagesTs/case_1_0000.png", "labelsTs/case_1.png", ["imagesTr/case_1_0000.png"]),
    ],
)
def test_masks_are_paired_by_name(image, mask, other_images):
    pairing = pair_masks(Path(), [*map(Path, [image, mask, *other_images])])
    assert pairing.vessels == {Path(image): VesselAnnotation(Path(mask))}
    assert (pairing.masks, pairing.unpaired) == ({Path(mask)}, [])


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["masks", "disc_masks"], "masks"),
        (["vessel_masks", "disc_masks"], "vessel_masks"),
        (["masks/artery", "masks/vein"], None),
    ],
)
def test_masks_of_other_structures_are_not_paired(directories, expected):
    masks = [Path(directory, "1.png") for directory in directories]
    pairing = pair_masks(Path(), [Path("images/1.png"), *masks])
    vessel_paths = [annotation.vessel_path for annotation in pairing.vessels.values()]
    assert vessel_paths == ([Path(expected, "1.png")] if expected else [])
    assert pairing.unpaired == ([] if expected else masks)


def test_mask_that_fits_two_photographs_is_unpaired():
    pairing = pair_masks(Path(), [*map(Path, ["x/1.png", "y/1.png", "masks/1.png"])])
    assert (pairing.vessels, pairing.unpaired) == ({}, [Path("masks/1.png")])


def test_manual_grading_directory_holds_photographs(tmp_path):
    expected = {"auto_grading/0/a.jpg": 0, "manual_grading/0/a.jpg": 0, "manual_grading/4/b.jpg": 4}
    write_files(tmp_path, *expected)
    assert discover_grades(tmp_path) == expected


def test_directories_and_tables_override_customary_splits_and_disease_names(tmp_path):
    for seed, (split, name) in enumerate((("test", "Image_01L"), ("train", "Image_09L"))):
        save_pair(*(tmp_path / f"chase/{split}/{name}{end}.png" for end in ("", "_1stHO")), seed)
    assert [record.split for record in discover_records([tmp_path / "chase"])] == ["test", "train"]

    root = tmp_path / "diseases"
    for seed, disease in enumerate(("normal", "glaucoma")):
        save_pair(*(root / f"{disease}/{role}/{seed}.png" for role in ("images", "labels")), seed)
    assert [record.grade for record in discover_records([root])] == [None, None]
    (root / "grades.csv").write_text("image,grade\n0.png,0\n1,3\n")
    records = discover_records([root])
    assert [record.grade for record in records] == [3, 0]
    assert {record.vessel_annotation.vessel_path.parent.name for record in records} == {"labels"}


def test_duplicate_keeps_both_its_grade_and_its_vessel_mask(tmp_path):
    save_pair(tmp_path / "annotated/a.png", tmp_path / "annotated/a_mask.png", 1)
    (tmp_path / "graded/3").mkdir(parents=True)
    render_pair(1)[0].save(tmp_path / "graded/3/b.png")
    result = prepare(tmp_path / "annotated", tmp_path / "graded", size=64)
    (sample,) = read_samples_by_file(result).values()
    assert (sample.label, sample.mask is not None) == (3, True)


def test_public_vessel_sets_are_read_as_downloaded(tmp_path):
    seeds = {}

    def write_pair(image_name, mask_name, second_mask_name=None, fov_name=None):
        seeds[Path(image_name).name] = seed = len(seeds)
        photograph, mask = render_pair(seed)
        fov_mask = np.asarray(photograph).any(2) & (np.arange(176) > 60)
        masks = {mask_name: mask, second_mask_name: mask[::-1], fov_name: fov_mask}
        images = {name: Image.fromarray(masks[name]).convert("L") for name in masks if name}
        for name, image in {image_name: photograph, **images}.items():
            path, buffer = tmp_path / "sets" / name, io.BytesIO()
            path.parent.mkdir(parents=True, exist_ok=True)
            suffix = Path(name.removesuffix(".gz")).suffix.lower()
            image.save(buffer, Image.registered_extensions()[suffix])
            path.write_bytes((gzip.compress if ".gz" in name else bytes)(buffer.getvalue()))

    for n, split in (("21", "training"), ("01", "test")):
        names = [f"1st_manual/{n}_manual1.gif", f"2nd_manual/{n}_manual2.gif"]
        names = [f"images/{n}_{split}.tif", *names, f"mask/{n}_{split}_mask.gif"]
        write_pair(*(f"one/{split}/{name}" for name in names))
    for n in ("0139", "0162"):
        masks = (f"two/labels-{observer}/im{n}.{observer}.ppm.gz" for observer in ("ah", "vk"))
        write_pair(f"two/stare-images/im{n}.ppm.gz", *masks)
    for n in ("04R", "05L"):
        write_pair(*(f"three/Image_{n}{end}" for end in (".jpg", "_1stHO.png", "_2ndHO.png")))
    for n, category in (("05_dr", "four/diabetic_retinopathy"), ("06_h", "four/healthy")):
        fov_name = f"{category}_fovmask/{n}_mask.tif"
        write_pair(f"{category}/{n}.JPG", f"{category}_manualsegm/{n}.tif", fov_name=fov_name)

    for sources in ([tmp_path / "sets"], sorted((tmp_path / "sets").iterdir())):
        result = prepare(*sources, size=64)
        assert result["pairs"] == result["ungraded"] == {"train": 4, "validation": 0, "test": 4}
        assert result["rejections"] == {"unused_mask": 6}
        assert {s["name"] for s in result["sources"]} == {"DRIVE", "STARE", "CHASE_DB1", "HRF"}
        assert {seeds[Path(n).name] for n in read_samples_by_file(result, "test")} == {1, 3, 5, 7}
        for name, sample in read_samples_by_file(result).items():
            annotation = decode_png(sample.columns["tracing"])
            mask = render_pair(seeds[Path(name).name])[1]
            assert np.array_equal(annotation == 255, mask & (annotation > 0))
            assert annotation[:, :60].any() == (sample.columns["source"] in ("STARE", "CHASE_DB1"))
    loaded = datasets.load_dataset(result["path"], split="train", cache_dir=tmp_path / "cache")
    assert (np.unique(loaded[0]["mask"]).tolist(), loaded[0]["label"]) == ([0, 255], -1)


def test_nnunet_layout_keeps_its_official_split(tmp_path):
    for seed, suffix in enumerate(("Tr", "Ts")):
        image_path = tmp_path / f"images{suffix}/case_{seed}_0000.png"
        save_pair(image_path, tmp_path / f"labels{suffix}/case_{seed}.png", seed)
    records = discover_records([tmp_path])
    assert [(r.split, bool(r.vessel_annotation)) for r in records] == [
        ("train", True),
        ("test", True),
    ]


def test_every_invalid_mask_is_reported(tmp_path, capsys):
    root = write_pair_directory(tmp_path / "pairs", 10, 0) / "train"
    Image.new("L", (176, 156)).save(root / "masks/0.png")
    Image.fromarray(MASK).resize((88, 78)).save(root / "masks/1.png")
    (root / "images/2.png").unlink()
    (root / "masks/3.png").unlink()
    Image.fromarray(np.asarray(render_pair(4)[0]).any(2)).save(root / "masks/4.png")
    (root / "masks/5.png").write_bytes(b"not an image")
    exif = Image.Exif()
    exif[0x0112] = 3
    render_pair(6)[0].save(root / "images/6.png", exif=exif)
    disc = np.pad(np.ones((24, 24), bool), ((66, 66), (76, 76)))
    Image.fromarray(disc).save(root / "masks/7.png")
    save_spot_mask(root / "masks/9.png")
    result = prepare(root, size=64)
    reasons = read_rejection_reasons(result)
    assert [reasons.get(f"{n}.png") for n in range(10)] == [
        *("empty_mask", "mis_sized_mask", "unpaired_mask", "no_mask", "not_vessels"),
        *("unreadable_mask", "turned_mask", "not_vessels", None, "not_vessels"),
    ]
    assert f"{root / 'masks/1.png'} is 88x78 px" in capsys.readouterr().err


def test_graded_photographs_keep_vessel_masks_and_skip_masks_of_spots(tmp_path):
    for grade in range(5):
        for kind in ("vessels", "spots"):
            paths = (tmp_path / kind / f"{grade}/{grade}{end}.png" for end in ("", "_mask"))
            save_pair(*paths, grade)
        save_spot_mask(tmp_path / f"spots/{grade}/{grade}_mask.png")
    Image.new("L", (176, 156)).save(tmp_path / "vessels/2/2_mask.png")
    results = paired, unpaired = [prepare(tmp_path / kind) for kind in ("vessels", "spots")]
    samples = [list(read_samples_by_file(result).values()) for result in results]
    assert {s.label: s.mask is not None for s in samples[0]} == {g: g != 2 for g in range(5)}
    assert read_rejection_reasons(paired) == {"2_mask.png": "empty_mask"}
    assert "pairs" not in unpaired
    assert (unpaired["kept"], unpaired["rejections"]) == (5, {"not_vessels": 5})
    assert [len(rows[0].decode_image()) for rows in samples] == [512, 256]


def test_masks_of_spots_without_grades_stop_the_run(tmp_path):
    root = write_pair_directory(tmp_path / "exudates", 2, 0)
    for path in root.glob("train/masks/*"):
        save_spot_mask(path)
    with pytest.raises(UserError, match="2 masks that show no vessel tree"):
        prepare(root)


def test_unlabelled_photographs_need_a_source_of_pairs(tmp_path, pair_sources):
    for seed in range(3):
        save_photograph(tmp_path / f"unlabelled/{seed}x.jpg", seed)
    with pytest.raises(UserError, match="has a grade or a vessel mask"):
        prepare(tmp_path / "unlabelled")
    result = prepare(tmp_path / "unlabelled", pair_sources[0], size=64)
    assert sum(result["ungraded"].values()) - sum(result["pairs"].values()) == 3


def test_mask_is_cropped_as_its_photograph_and_the_crop_is_invertible(tmp_path):
    """The mask is also the photograph's blue channel, so their crops must be equal."""
    image, mask = render_pair(3)
    pixels = np.array(image.resize((352, 240)))
    mask = np.asarray(Image.fromarray(mask).resize((352, 240)))
    pixels[..., 2] = 255 * mask
    Image.fromarray(pixels).save(tmp_path / "a.png")
    Image.fromarray(mask).save(tmp_path / "a_mask.png")
    sample = read_samples_by_file(prepare(tmp_path, size=384))["a.png"]
    assert np.array_equal(sample.decode_mask() == 255, sample.decode_image()[..., 2] > 127)
    cropped = torch.tensor(sample.decode_mask())[None, None] / 255
    restored = undo_fov_crop(cropped, sample.columns["field"], mask.shape) > 0.5
    assert (restored & mask).sum() / (restored | mask).sum() > 0.97


@given(seed=st.integers(0, 999))
def test_masks_stay_aligned_with_their_images_through_augmentation(seed, tmp_path_factory):
    mask = np.kron(np.random.default_rng(seed).random((16, 16)) < 0.3, np.ones((8, 8), np.uint8))
    pixels = np.repeat(200 - 100 * mask[..., None], 3, 2)
    image = DecodedImage(0, pixels, (1, 1, 1, 1), 0, {}, vessel_mask=255 * mask)
    dataset = VesselTarget().load_dataset([image], 1, 128, tmp_path_factory.getbasetemp())
    config = load_recipe("smoke").with_overrides({"segmenter.max_noise_std": 0}).segmenter
    with fork_seeded_rng(seed):
        task = SegmenterTask(config, select_device(), [dataset])
        crops = task.sample_batch(config.schedule.batch_size).cpu()
    for crop in crops:
        darkness, vessels = (channel[crop[4] == 1] for channel in (-crop[1], crop[3]))
        assert torch.corrcoef(torch.stack([darkness, vessels]))[0, 1] > 0.7
