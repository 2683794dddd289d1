from dataclasses import replace

import torch

from synthfundus.datasets.prepared import PreparedDataset
from synthfundus.datasets.vessel_pairs import VesselPairDataset
from synthfundus.filters.base import CandidateBatch, FilterContext
from synthfundus.filters.copy_search import build_copy_index, render_vessel_masks
from synthfundus.filters.memorization import MaskCopyFilter
from synthfundus.model.checkpoint import Checkpoint, read_model
from synthfundus.runtime.device import select_device

CPU = torch.device("cpu")


def test_only_masks_with_vessels_can_be_copies(pair_model, pair_data, tmp_path):
    dataset = PreparedDataset.open(pair_data)
    pairs = VesselPairDataset(dataset, 128)
    splits = dataset.load_splits(64, tmp_path, row_mask=pairs.is_annotated)
    train = splits.train.with_vessel_masks(pairs.load_masks(None, CPU))
    images = train.get_batch(torch.arange(2), CPU)
    stroke = torch.zeros(1, 64, 64)
    stroke[0, 30, 24:40] = 1
    images = replace(images, vessel_masks=torch.stack([images.vessel_masks[0], stroke]))
    index = build_copy_index([render_vessel_masks(images)])
    checkpoint = Checkpoint(pair_model, read_model(pair_model)[0], select_device(device="cpu"))
    context = FilterContext(checkpoint, pairs=True, extra_mask_descriptors=[index])
    tree, sparse = MaskCopyFilter(context).compute_scores(CandidateBatch(images, torch.zeros(2)))
    assert tree > 0.9 and sparse == 0
