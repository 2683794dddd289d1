"""A published model's statistics must not reveal which photographs trained it."""

from pathlib import Path

import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch.distributions import Categorical, MixtureSameFamily, MultivariateNormal

from synthfundus import generate, publish
from synthfundus.datasets.prepared import PreparedDataset
from synthfundus.filters.quality import fit_gaussian, is_low_rank
from synthfundus.model.acquisition_distribution import AcquisitionMixture, AcquisitionTable
from synthfundus.model.checkpoint import Checkpoint, read_model
from synthfundus.runtime.device import select_device
from synthfundus.storage.tensor_io import load_tensors
from synthfundus.transforms.acquisition import measure_acquisition

FORMAT_1_MODEL = Path(__file__).parents[1] / "stored/1/model"
# With about 200 members and 50 non-members, the standard error of an AUC is 0.045.
MAX_AUC = 0.63


def export_checkpoint(model):
    path = Path(publish(model=model, dry_run=True, copy_sample=2)["path"])
    return Checkpoint(path, read_model(path)[0], select_device())


def compute_membership_auc(score, members, non_members):
    labels = [1] * len(members) + [0] * len(non_members)
    return roc_auc_score(labels, torch.cat([score(members), score(non_members)]))


def stack_columns(rows):
    return torch.cat([rows.clarity, rows.mean_colors, rows.sharpness], 1)


def test_published_acquisition_does_not_separate_training_from_held_out(model, data, tmp_path):
    mixture = export_checkpoint(model).load_training_statistics().acquisition
    members, non_members = (
        measure_acquisition(next(split.iter_batches(len(split), torch.device("cpu"))))
        for split in PreparedDataset.open(data).load_splits(64, tmp_path)
    )
    columns = stack_columns(members), stack_columns(non_members)

    def compute_matching_auc(distribution):
        samples = stack_columns(distribution.sample(range(2000)))
        return compute_membership_auc(lambda x: -torch.cdist(x, samples).amin(1), *columns)

    assert compute_matching_auc(AcquisitionTable(members)) > 0.95
    assert compute_matching_auc(mixture) < MAX_AUC
    weights, means, factors = mixture.camera
    density = MixtureSameFamily(Categorical(weights), MultivariateNormal(means, scale_tril=factors))
    assert compute_membership_auc(density.log_prob, *columns) < MAX_AUC


def test_feature_gaussian_does_not_separate_its_images_from_others():
    torch.manual_seed(0)
    mixing = torch.randn(256, 256) / torch.arange(1, 257)[:, None]
    members, non_members = torch.randn(2, 400, 256) @ mixing

    def compute_auc(mean, whiten):
        return compute_membership_auc(
            lambda x: -((x - mean) @ whiten).norm(dim=1), members, non_members
        )

    full_whiten = torch.linalg.cholesky(members.T.double().cov().inverse()).float()
    assert compute_auc(members.mean(0), full_whiten) > 0.95
    gaussian = fit_gaussian(members)
    assert compute_auc(gaussian["mean"], gaussian["whiten"]) < MAX_AUC


def test_every_published_file_is_a_network_or_an_audited_aggregate(pair_model):
    checkpoint = export_checkpoint(pair_model)
    names = {path.stem for path in checkpoint.path.glob("*.safetensors")}
    assert names - {*checkpoint.recipe.component_names} == {"prior", "real_features", "mask_index"}
    assert is_low_rank(checkpoint.load_tensors("real_features"))
    assert [x.numel() for x in checkpoint.load_tensors("mask_index").values()] == [1]
    assert sum(x.numel() for x in checkpoint.load_tensors("prior").values()) < 150
    assert load_tensors(pair_model / "prior.safetensors").keys() == (
        checkpoint.load_tensors("prior").keys()
    )


def test_export_of_stored_model_omits_rows_and_full_covariance():
    checkpoint = export_checkpoint(FORMAT_1_MODEL)
    stored = Checkpoint(FORMAT_1_MODEL, checkpoint.recipe, checkpoint.device_context)
    table, mixture = (c.load_training_statistics().acquisition for c in (stored, checkpoint))
    assert isinstance(table, AcquisitionTable) and isinstance(mixture, AcquisitionMixture)
    assert mixture.appearance_moments == pytest.approx(table.appearance_moments, rel=1e-3)
    assert not checkpoint.has_tensors("real_features")
    assert "`distance` filter was removed" in (checkpoint.path / "README.md").read_text()
    result = generate(model=checkpoint.path, stage=2, n=1)
    assert "grade" in result["rejections"] and "distance" not in result["rejections"]
