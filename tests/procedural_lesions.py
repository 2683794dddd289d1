"""Procedural photographs with lesion masks, in IDRiD's layout."""

import numpy as np
from PIL import Image, ImageDraw
from procedural_fundus import render_pair

# Directory, file suffix, colour and radius in pixels, for the class ids 1 to 4.
_LESIONS = (
    ("1. Microaneurysms", "MA", (120, 20, 15), 2),
    ("2. Haemorrhages", "HE", (95, 15, 10), 4),
    ("3. Hard Exudates", "EX", (250, 230, 110), 3),
    ("4. Soft Exudates", "SE", (235, 215, 190), 5),
)


def render_lesion_pair(seed):
    """Return a photograph and its class ids. Only even seeds have soft exudates."""
    image, rng = render_pair(seed)[0], np.random.default_rng([seed, 2])
    class_ids = Image.new("L", image.size)
    for class_id, (_, _, color, radius) in enumerate(_LESIONS[: 4 - seed % 2], 1):
        for center in rng.uniform((54, 36), (138, 120), (3, 2)):
            ImageDraw.Draw(image).circle(tuple(center), radius, color)
            ImageDraw.Draw(class_ids).circle(tuple(center), radius, class_id)
    return image, np.asarray(class_ids)


def write_lesion_directory(root, train_count, test_count, first_seed=0):
    """Write photographs named by their seeds, with a red-palette mask for each class present."""
    for seed in range(first_seed, first_seed + train_count + test_count):
        split = "a. Training Set" if seed < first_seed + train_count else "b. Testing Set"
        image, class_ids = render_lesion_pair(seed)
        files = {f"1. Original Images/{split}/eye_{seed}.png": image}
        masks = {(name, suffix): class_ids == n for n, (name, suffix, *_) in enumerate(_LESIONS, 1)}
        masks["5. Optic Disc", "OD"] = np.pad(np.ones((20, 20), bool), ((68, 68), (50, 106)))
        for (directory, suffix), mask in masks.items():
            if mask.any():
                name = (
                    f"2. All Segmentation Groundtruths/{split}/{directory}/eye_{seed}_{suffix}.tif"
                )
                files[name] = Image.fromarray(mask.astype(np.uint8))
                files[name].putpalette([0, 0, 0, 255, 0, 0])
        for name, content in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            content.save(root / name)
    return root
