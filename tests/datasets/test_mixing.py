import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from synthfundus import UserError, create_mixed_sampler, generate, publish

COUNTS = st.lists(st.integers(1, 300), min_size=3, max_size=3)


@given(COUNTS, COUNTS, st.floats(0.05, 0.95))
def test_every_grade_has_equal_probability_and_synthetic_fraction(real, synthetic, fraction):
    labels = [np.repeat(range(3), counts) for counts in (real, synthetic)]
    weights = create_mixed_sampler(*labels, fraction).weights.numpy()
    real_weights, synthetic_weights = np.split(weights, [sum(real)])
    assert np.bincount(labels[0], real_weights) == pytest.approx([(1 - fraction) / 3] * 3, 1e-4)
    assert np.bincount(labels[1], synthetic_weights) == pytest.approx([fraction / 3] * 3, 1e-4)


def test_ungraded_images_and_purely_synthetic_grades_are_not_sampled():
    real_labels, synthetic_labels = [0, 0, -1, 2], torch.tensor([0, 1, 2, 3])
    generator = torch.Generator().manual_seed(0)
    indices = list(create_mixed_sampler(real_labels, synthetic_labels, 0.2, 2000, generator))
    assert set(indices) == {0, 1, 3, 4, 6}
    assert np.mean(np.array(indices) >= 4) == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 0, 3], [3, 3]), "no image of grade 0"),
        ((["mild"], [0]), "real_labels must be"),
        (([-1, -1], [0]), "real_labels must be"),
        (([0], []), "synthetic_labels must be"),
        (([0], [0.5]), "synthetic_labels must be"),
        (([0], None), "synthetic_labels must be"),
        (([0], [0], 1.0), "synthetic_fraction must be"),
        (([0], [0], 0.2, 0), "num_samples must be"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(UserError, match=message):
        create_mixed_sampler(*arguments)


@pytest.mark.parametrize("shard_format", ["parquet", "webdataset"])
def test_card_snippet_yields_mixed_batches(model, data, shard_format):
    generated = generate(model=model, n=10, no_filter=True)["path"]
    directory = publish(generated, format=shard_format, dry_run=True)["path"]
    card = Path(directory, "README.md").read_text()
    code = "".join(re.findall(r"```python\n(.*?)```", card, re.DOTALL))
    code = code.replace("PATH_TO_THIS_DIRECTORY", Path(directory).as_posix())
    variables = {}
    exec(code.replace("PREPARED", data.as_posix()), variables)
    batch = next(iter(variables["loader"]))
    assert batch["image"].shape == (32, 3, 64, 64) and batch["label"].shape == (32,)
    weights, real_count = variables["sampler"].weights, len(variables["real"])
    assert len(weights) == len(variables["mixed"]) == real_count + 10
    assert float(weights[real_count:].sum()) == pytest.approx(0.2)
