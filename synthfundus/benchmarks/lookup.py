"""Lookup of the data that a generator was trained on."""

from functools import partial

from ..datasets.prepared import PreparedDataset
from ..ingest.lookup import is_trained_on
from ..storage.manifests import DataManifest, ModelReference
from ..storage.workspace import Workspace


def find_training_dataset(
    workspace: Workspace, model: ModelReference, candidate: PreparedDataset
) -> PreparedDataset | None:
    """Return `model`'s training data if it is `candidate` or is in `workspace`, else None."""
    if is_trained_on(model, candidate.manifest):
        return candidate
    path = workspace.find_matching(DataManifest, partial(is_trained_on, model))
    return PreparedDataset.open(path) if path else None
