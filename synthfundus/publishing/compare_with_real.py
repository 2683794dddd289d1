"""Measure whether this set helps on your photographs: real only, against real plus synthetic.

    pip install torch timm datasets scikit-learn
    python compare_with_real.py SET PHOTOS

SET is a Hub id or a directory. PHOTOS has train/ and test/, with disjoint patients, each with one
directory per grade from 0. Both arms fit a class-balanced linear model on frozen features. The
bootstrap treats test images as independent, so its interval is too narrow if patients repeat.
"""

import argparse
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import numpy as np
import timm
import torch
from datasets import load_dataset
from PIL import Image, ImageOps
from sklearn.linear_model import Ridge
from sklearn.metrics import cohen_kappa_score
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight

LabelledImages = Iterable[tuple[Image.Image, int]]
LabelledFeatures = tuple[np.ndarray, np.ndarray]


def crop_to_fov(image: Image.Image, resolution: int = 256) -> np.ndarray:
    """Centre the field of view on black. Real and synthetic images get the same crop."""
    image = ImageOps.exif_transpose(image).convert("RGB")
    foreground = np.asarray(image).max(2) > 15
    rows, columns = (np.flatnonzero(foreground.mean(axis) > 0.05) for axis in (1, 0))
    fov = image.crop((int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1))
    return np.asarray(ImageOps.pad(fov, (resolution, resolution), Image.Resampling.LANCZOS))


def load_photographs(directory: Path) -> LabelledImages:
    """Yield (image, grade) from the numbered subdirectories."""
    paths = sorted(directory.glob("[0-9]/[!.]*"))
    paths = [path for path in paths if path.suffix.lower() in Image.registered_extensions()]
    if not paths:
        raise SystemExit(f"{directory} has no images in directories named 0, 1 and so on.")
    return ((Image.open(path), int(path.parent.name)) for path in paths)


@torch.no_grad()
def extract_features(
    network: torch.nn.Module, images: LabelledImages, device: str
) -> LabelledFeatures:
    """Return pooled features (N, D) and grades (N,)."""
    features, grades, stream = [], [], iter(images)
    while batch := [(crop_to_fov(image), grade) for image, grade in islice(stream, 16)]:
        pixels = torch.from_numpy(np.stack([crop for crop, _ in batch])).to(device)
        (maps,) = network((pixels.permute(0, 3, 1, 2) / 255 - 0.45) / 0.225)
        features.append(torch.cat([maps.mean((2, 3)), maps.amax((2, 3))], 1).cpu())
        grades += [grade for _, grade in batch]
    return torch.cat(features).numpy(), np.array(grades)


def fit_and_predict(train_sets: list[LabelledFeatures], test_features: np.ndarray) -> np.ndarray:
    """Predict grades by ridge regression, weighting each set and each grade in it equally."""
    features, grades = (np.concatenate(arrays) for arrays in zip(*train_sets, strict=True))
    weights = np.concatenate([compute_sample_weight("balanced", y) / len(y) for _, y in train_sets])
    standardize = StandardScaler().fit(train_sets[0][0]).transform
    model = Ridge(alpha=0.5).fit(standardize(features), grades, weights / weights.sum())
    return model.predict(standardize(test_features)).round().clip(0, grades.max()).astype(int)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("set")
    parser.add_argument("photos", type=Path)
    parser.add_argument("--max-images", type=int, default=2000, help="synthetic images to use")
    parser.add_argument("--backbone", default="resnet18.a1_in1k", help="a convolutional timm model")
    parser.add_argument("--untrained", action="store_true", help="random weights; no download")
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    rows = load_dataset(options.set, split="train", streaming=True).take(options.max_images)
    generated = ((r["png"], r["cls"]) if "png" in r else (r["image"], r["label"]) for r in rows)
    network = timm.create_model(
        options.backbone, not options.untrained, features_only=True, out_indices=(-2,)
    )
    photographs = [load_photographs(options.photos / split) for split in ("train", "test")]
    real, (test_features, test_grades), synthetic = (
        extract_features(network.eval().to(device), images, device)
        for images in (*photographs, generated)
    )
    predictions = [fit_and_predict(arm, test_features) for arm in ([real], [real, synthetic])]

    def compute_qwks(indices: np.ndarray) -> list[float]:
        settings = {"labels": range(10), "weights": "quadratic"}
        return [
            cohen_kappa_score(test_grades[indices], y[indices], **settings) for y in predictions
        ]

    resamples = np.random.default_rng(0).integers(len(test_grades), size=(500, len(test_grades)))
    low, high = np.nanquantile(np.diff(list(map(compute_qwks, resamples))), [0.025, 0.975])
    real_qwk, mixed_qwk = compute_qwks(np.arange(len(test_grades)))
    verdict = "helps" if low > 0 else "harms" if high < 0 else "no evidence"
    print(f"QWK: real {real_qwk:.3f}, real + synthetic {mixed_qwk:.3f}")
    print(f"Gain {mixed_qwk - real_qwk:+.3f} (95% interval {low:+.3f} to {high:+.3f}): {verdict}")


if __name__ == "__main__":
    main()
