import numpy as np
import pytest
import torch

from synthfundus.datasets.fundus_dataset import sample_balanced_indices
from synthfundus.datasets.images import DecodedImage
from synthfundus.datasets.pixel_cache import TemporaryDatasetBuilder
from synthfundus.transforms.fov import Aperture


def test_balanced_sampling_makes_rare_and_common_grades_equally_likely():
    torch.manual_seed(0)
    grades = torch.tensor([0] * 500 + [1] * 50 + [2, 3, 4] * 3)
    frequencies = torch.bincount(grades[sample_balanced_indices(grades, 20_000)]) / 20_000
    assert frequencies.tolist() == pytest.approx([0.2] * 5, abs=0.015)


def test_temporary_dataset_returns_the_stored_images_and_leaves_no_file(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(3, 8, 8, 3), dtype=np.uint8)
    images = [DecodedImage(n, pixels[n], Aperture(1, 1, 1, 1), n + 1, {}) for n in range(3)]
    builder = TemporaryDatasetBuilder(5, 8, tmp_path)
    assert [image.index for image in builder.iter_and_store(images)] == [0, 1, 2]
    dataset = builder.build()
    del builder
    batch = dataset.get_batch(torch.tensor([2, 0]), torch.device("cpu"))
    assert np.array_equal(batch.pixels, pixels[[2, 0]])
    assert dataset.grades.tolist() == [1, 2, 3]
    assert not any(tmp_path.iterdir())
