import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFilter
from procedural_fundus import render_fundus

from synthfundus.ingest.field_of_view import detect_fov
from synthfundus.ingest.quality import DEFAULT_MIN_QUALITY, compute_quality
from synthfundus.transforms.fov import RIM_MARGIN, Aperture, crop_to_fov, get_aperture_mask

FUNDUS = render_fundus(1, 2, 256)


def add_border(left, top, width, height, image_size=(400, 320), color="black"):
    image = Image.new("RGB", image_size, color)
    fov_mask = Image.fromarray(get_aperture_mask(Aperture(), 256))
    image.paste(FUNDUS.resize((width, height)), (left, top), fov_mask.resize((width, height)))
    return image


@given(st.integers(0, 90), st.integers(0, 20), st.integers(180, 300), st.integers(200, 300))
def test_axis_aligned_ellipse_is_cropped_to_the_same_circle(left, top, width, height):
    image = add_border(left, top, width, height)
    fov = detect_fov(image)
    ellipse = fov.x, fov.y, fov.radius_x / RIM_MARGIN, fov.radius_y / RIM_MARGIN
    expected_ellipse = left + width / 2, top + height / 2, width / 2, height / 2
    assert ellipse == pytest.approx(expected_ellipse, abs=1.5)
    assert fov.aperture == Aperture()
    expected = crop_to_fov(FUNDUS, detect_fov(FUNDUS), 128).astype(int)
    assert np.abs(crop_to_fov(image, fov, 128) - expected).mean() < 2


@pytest.mark.parametrize("padding", [0, 30])
def test_flat_edges_are_measured_at_or_inside_the_image_border(padding):
    image = add_border(50, -30, 300, 300, (400, 240)).crop((0, -padding, 400, 240 + padding))
    fov = detect_fov(image)
    assert fov.radius_y == pytest.approx(148, abs=2)
    assert fov.aperture == pytest.approx((1, 1, 0.8, 0.8), abs=0.015)


def test_text_notches_and_shadows_do_not_move_the_fov_and_are_masked():
    image = add_border(60, 10, 300, 300)
    draw = ImageDraw.Draw(image)
    draw.rectangle((20, 10, 95, 40), "white")
    draw.rectangle((310, 40, 340, 70), "white")
    draw.ellipse((20, 110, 110, 220), "black")
    fov = detect_fov(image)
    assert (fov.x, fov.y, fov.radius_x) == pytest.approx((210, 160, 148), abs=1.5)
    assert fov.aperture == Aperture()
    assert not crop_to_fov(image, fov, 128)[~get_aperture_mask(Aperture(), 128)].any()


def test_white_borders_borderless_crops_and_blank_images():
    assert detect_fov(add_border(60, 10, 300, 300, color="white")).x == pytest.approx(210, abs=1.5)
    assert detect_fov(FUNDUS.crop((48, 48, 208, 208))).radius_x == pytest.approx(79, abs=1)
    assert detect_fov(Image.new("RGB", (200, 200))) is None


def test_blur_lowers_quality_but_only_a_uniform_fov_is_below_the_default():
    mask = get_aperture_mask(Aperture(), 256)
    uniform = Image.new("RGB", FUNDUS.size, (150, 80, 40))
    images = FUNDUS, FUNDUS.filter(ImageFilter.GaussianBlur(3)), uniform
    sharp, blurred, blank = (compute_quality(np.asarray(i) * mask[..., None], mask) for i in images)
    assert sharp > blurred > DEFAULT_MIN_QUALITY > blank
