"""Procedurally rendered fundus images, whose lesion count increases with the grade."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter


def get_disc_position(seed):
    """Return the optic disc position of `render_fundus(seed)`, in radii from the centre."""
    rng = np.random.default_rng([seed, 1])
    return rng.choice([-1, 1]) * rng.uniform(0.35, 0.65), rng.uniform(-0.15, 0.15)


def _sample_background(seed):
    rng = np.random.default_rng(seed)
    return rng, np.array([190, 95, 45]) * rng.uniform(0.7, 1.15) * rng.uniform(0.9, 1.1, 3)


def _draw_vessels(draw, rng, seed, size, color):
    disc_position = get_disc_position(seed)
    for heading in np.pi / 2 * np.repeat([-1, 1], 6) + rng.normal(0, 0.7, 12):
        headings = heading + np.cumsum(rng.normal(0, 0.22, 24))
        path = disc_position + np.cumsum(0.05 * np.c_[np.cos(headings), np.sin(headings)], 0)
        line = [tuple(point) for point in (np.r_[[disc_position], path] + 1) * size]
        draw.line(line, color, max(size // 40, 1))


def render_vessel_mask(seed, size=128):
    """Return the boolean vessel mask of `render_fundus(seed)`."""
    image = Image.new("L", (2 * size, 2 * size))
    _draw_vessels(ImageDraw.Draw(image), _sample_background(seed)[0], seed, size, 255)
    return (np.asarray(image.reduce(2)) > 127) & np.asarray(render_fundus(seed, size=size)).any(2)


def render_fundus(seed, grade=0, size=128):
    """Return a circular field of view that is inscribed in a black square."""
    (rng, background), canvas_size = _sample_background(seed), 2 * size
    image = Image.new("RGB", (canvas_size, canvas_size), tuple(background.astype(int)))
    draw = ImageDraw.Draw(image)

    def draw_circle(center, radius, color):
        draw.circle(tuple((np.array(center) + 1) * size), radius * size, fill=color)

    draw_circle(get_disc_position(seed), 0.14, (250, 215, 140))
    _draw_vessels(draw, rng, seed, size, tuple((background * [0.7, 0.45, 0.5]).astype(int)))
    for index in range(5 * grade**2):
        color = (95, 15, 10) if index % 2 else (250, 230, 110)
        draw_circle(rng.uniform(-0.7, 0.7, 2), rng.uniform(0.025, 0.05), color)
    blurred = image.filter(ImageFilter.GaussianBlur(canvas_size / 256))
    pixels = np.asarray(blurred.reduce(2)).astype(float)
    y, x = (np.mgrid[:size, :size] + 0.5) * 2 / size - 1
    pixels = pixels * (1 - 0.25 * (x**2 + y**2))[..., None] + rng.normal(0, 1, pixels.shape)
    return Image.fromarray((pixels.clip(0, 255) * (x**2 + y**2 <= 1)[..., None]).astype(np.uint8))


def render_photograph(seed, grade=0):
    """Return a fundus as a camera frames it: off-centre, with a border."""
    frame = Image.new("RGB", (176, 140))
    frame.paste(render_fundus(seed, grade), (20 + seed % 9, 6))
    return frame


def save_photograph(path, seed, grade=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    render_photograph(seed, grade).save(path, quality=95)
    return path


def render_pair(seed):
    """Return a photograph whose field of view is 144 px wide, and its vessel mask."""
    frame, mask = Image.new("RGB", (176, 156)), np.zeros((156, 176), bool)
    frame.paste(render_fundus(seed, size=144), (20 + seed % 9, 6))
    mask[6:150, 20 + seed % 9 :][:, :144] = render_vessel_mask(seed, 144)
    return frame, mask


def save_pair(image_path, mask_path, seed):
    photograph, mask = render_pair(seed)
    for path, image in ((image_path, photograph), (mask_path, Image.fromarray(mask).convert("L"))):
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path)


def write_pair_directory(root, train_count, test_count, first_seed=0):
    for index in range(train_count + test_count):
        split, name = root / ("train" if index < train_count else "test"), f"{index}.png"
        save_pair(split / "images" / name, split / "masks" / name, first_seed + index)
    return root


def write_graded_directory(root, counts, first_seed=0):
    """Write one subdirectory per grade, with two eyes per patient and EyePACS file names."""
    for grade, count in enumerate(counts):
        for index in range(count):
            name = f"{first_seed + 1000 * grade + index // 2}_{('left', 'right')[index % 2]}.jpg"
            save_photograph(root / str(grade) / name, first_seed + 1000 * grade + index, grade)
    return root
