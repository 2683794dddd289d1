from collections import Counter

import pytest
import torch
from torch.utils.data import DataLoader

from synthfundus import FundusPipeline, SyntheticFundusDataset, UserError


@pytest.fixture(scope="module")
def pipeline(model):
    return FundusPipeline.from_pretrained(model, device="cpu")


def list_pixels(samples):
    return [sample["image"].numpy().tobytes() for sample in samples]


def test_epoch_is_balanced_and_collates(pipeline):
    batches = list(DataLoader(SyntheticFundusDataset(pipeline, 10, no_filter=True), batch_size=4))
    assert batches[0]["image"].shape == (4, 3, 64, 64) and batches[0]["image"].max() <= 1
    labels = torch.cat([batch["label"] for batch in batches])
    assert labels.bincount().tolist() == [2] * 5


def test_no_image_repeats_across_epochs_or_worker_counts(pipeline):
    dataset = SyntheticFundusDataset(pipeline, length=5, no_filter=True)
    forked = DataLoader(dataset, None, num_workers=2, multiprocessing_context="fork")
    pickled = DataLoader(dataset, None, num_workers=1, multiprocessing_context="spawn")
    epochs = [list(loader) for loader in (dataset, dataset, forked, forked, pickled, dataset)]
    assert all(sorted(sample["label"] for sample in epoch) == [*range(5)] for epoch in epochs)
    assert len({pixels for epoch in epochs for pixels in list_pixels(epoch)}) == 30
    dataset.set_epoch(1)
    assert list_pixels(dataset) == list_pixels(epochs[1])


def test_ranks_yield_equally_many_different_images(model, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    samples = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        pipeline = FundusPipeline.from_pretrained(model)
        dataset = SyntheticFundusDataset(pipeline, 5, grades=[0, "severe"], no_filter=True)
        assert len(dataset) == 3
        samples += dataset
    assert len(set(list_pixels(samples))) == 6
    assert Counter(sample["label"] for sample in samples) == {0: 3, 3: 3}


def test_transform_receives_image_and_mask(pair_model):
    pipeline = FundusPipeline.from_pretrained(pair_model)
    dataset = SyntheticFundusDataset(
        pipeline, 1, pairs=True, no_filter=True, transform=lambda sample: sample["mask"].shape
    )
    assert list(dataset) == [(1, 64, 64)]


@pytest.mark.parametrize("arguments", [{"length": 0}, {"length": 2.5}, {"length": 1, "size": 5}])
def test_invalid_argument_is_rejected_on_construction(pipeline, arguments):
    with pytest.raises(UserError, match=[*arguments][-1]):
        SyntheticFundusDataset(pipeline, **arguments)
