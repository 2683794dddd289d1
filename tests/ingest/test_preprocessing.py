"""Image files as cameras and editors save them."""

from functools import partial

import numpy as np
import pytest
from dicom_files import save_dicom
from PIL import ExifTags, Image, ImageDraw, ImageFilter
from procedural_fundus import render_fundus, render_photograph
from pydicom import uid

from synthfundus.ingest.image_io import is_image
from synthfundus.ingest.preprocessing import preprocess_record
from synthfundus.ingest.records import SourceRecord
from synthfundus.storage.png import decode_png

PHOTOGRAPH = render_photograph(1, 2)
NOISE = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)


def make_background_transparent(color):
    image = Image.new("RGBA", PHOTOGRAPH.size, (*color, 0))
    image.paste(PHOTOGRAPH, mask=Image.fromarray(np.asarray(PHOTOGRAPH).any(2)))
    return image


def save_with_exif_rotation(path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    PHOTOGRAPH.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=95)


def apply_high_pass_filter(image):
    detail = np.asarray(image, float) - np.asarray(image.filter(ImageFilter.GaussianBlur(6)))
    return Image.fromarray((4 * detail + 128).clip(0, 255).astype(np.uint8))


def preprocess_file(path, resolution=64):
    return preprocess_record(SourceRecord(path, path.parent), resolution)


def crop_file(path):
    return decode_png(preprocess_file(path, 128).png_files["image"]).astype(int)


WRITERS = {
    **dict.fromkeys(("a.TIF", "a.bmp", "a.gif", "a.ppm", "глаз é.PNG", "a.jp2"), PHOTOGRAPH.save),
    **dict.fromkeys(("a.jfif", "a.avif"), partial(PHOTOGRAPH.save, quality=95)),
    "unknown.extension": partial(PHOTOGRAPH.save, format="PNG"),
    "cmyk.jpg": partial(PHOTOGRAPH.convert("CMYK").save, quality=95),
    "alpha.png": make_background_transparent((0, 200, 90)).save,
    "white.png": make_background_transparent((255, 255, 255)).convert("RGB").save,
    "rotated.JPG": save_with_exif_rotation,
    "a.DCM": partial(save_dicom, PHOTOGRAPH),
    "deflated.IMA": partial(save_dicom, PHOTOGRAPH, syntax=uid.DeflatedExplicitVRLittleEndian),
    "no_preamble": partial(save_dicom, PHOTOGRAPH, syntax=None),
    "IM0001": partial(save_dicom, PHOTOGRAPH, syntax=uid.JPEGBaseline8Bit),
    "1.2.840.12": partial(save_dicom, PHOTOGRAPH, bit_depth=12),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_crop(tmp_path, name):
    PHOTOGRAPH.save(tmp_path / "reference.png")
    WRITERS[name](tmp_path / name)
    assert is_image(tmp_path / name)
    assert np.abs(crop_file(tmp_path / name) - crop_file(tmp_path / "reference.png")).mean() < 4


@pytest.mark.parametrize(
    ("image", "reason"),
    [
        (PHOTOGRAPH.convert("L"), "not_colour"),
        (Image.fromarray(np.asarray(PHOTOGRAPH.convert("L"), np.uint16) << 8), "not_colour"),
        (Image.fromarray(np.asarray(PHOTOGRAPH) >> 4), "too_dark"),
        (apply_high_pass_filter(PHOTOGRAPH), "filtered"),
        (Image.merge("RGB", PHOTOGRAPH.split()[::-1]), "not_fundus"),
        (Image.fromarray(NOISE | np.uint8([128, 0, 0])).resize((200, 200), 0), "not_fundus"),
        (Image.new("1", (9000, 9000)), "too_large"),
    ],
)
def test_non_fundus_image_is_rejected_with_its_reason(tmp_path, image, reason):
    image.save(tmp_path / "a.png")
    assert preprocess_file(tmp_path / "a.png").reason == reason


def test_oversized_dicom_file_is_rejected_by_its_header(tmp_path):
    save_dicom(PHOTOGRAPH, tmp_path / "a.dcm", Rows=60_000, Columns=60_000)
    assert preprocess_file(tmp_path / "a.dcm").reason == "too_large"


def test_truncated_dicom_file_is_unreadable(tmp_path):
    save_dicom(PHOTOGRAPH, path := tmp_path / "a.dcm")
    path.write_bytes(path.read_bytes()[:9000])
    assert preprocess_file(path).reason == "unreadable"


def test_missing_decoder_is_named(tmp_path):
    save_dicom(PHOTOGRAPH, tmp_path / "a.dcm", syntax=uid.JPEGLSLossless)
    (tmp_path / "a.heic").write_bytes(b"\0\0\0\x18ftypheic")
    assert "pylibjpeg" in preprocess_file(tmp_path / "a.dcm").detail
    assert "pillow-heif" in preprocess_file(tmp_path / "a.heic").detail


@pytest.mark.parametrize("position", [(2, 2), (130, 8), (130, 20), (130, 272), (10, 285)])
def test_text_in_the_border_is_removed_even_where_it_touches_a_flat_edge(tmp_path, position):
    image = Image.new("RGB", (400, 300))
    image.paste(render_fundus(1, 2, 300).crop((0, 30, 300, 270)), (50, 30))
    annotated = image.copy()
    ImageDraw.Draw(annotated).text(position, "MARKER 54", (0, 0, 255), font_size=14, stroke_width=1)
    annotated.paste(image, mask=Image.fromarray(np.asarray(image).any(2)))
    annotated.save(tmp_path / "a.png")
    pixels = crop_file(tmp_path / "a.png")
    assert (pixels[..., 2] - pixels[..., 0]).max() < 20
