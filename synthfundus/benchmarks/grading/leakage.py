"""Checks for test-set leakage, and for real data that only the generator had."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ...datasets.prepared import PreparedDataset
from ...features.reference import ReferenceDataset
from ...filters.copy_search import CopySearch, build_copy_index
from ...ingest.deduplication import SAME_EYE_THRESHOLD
from ...ingest.lookup import is_trained_on
from ...model.checkpoint import Checkpoint, read_model
from ...model.lineage import COPY_INDEX, is_published
from ...runtime.device import DeviceContext
from ...runtime.errors import UserError
from ...storage.manifests import (
    ModelLineage,
    ModelManifest,
    ModelReference,
    SetManifest,
)
from ...storage.outputs import read_manifest
from ...storage.workspace import Workspace
from ..lookup import find_training_dataset
from .pools import HELD_OUT, ImagePool

# Their publishers fixed a test split, which `prepare` keeps and no model trains on.
_OFFICIALLY_SPLIT_SOURCES = {"DeepDRiD", "IDRiD"}
_SEARCH_RESOLUTION, _BATCH_SIZE = 256, 64


@dataclass(frozen=True)
class LeakageAudit:
    """Searches for the `test_pools` of the benchmark on `dataset` in all data used to train."""

    dataset: PreparedDataset
    test_pools: Mapping[str, ImagePool]
    workspace: Workspace
    device_context: DeviceContext

    def check_pools(self, pools: Mapping[str, ImagePool]) -> None:
        """Raise `UserError` if a test eye is in one of the `pools`."""
        for name, pool in pools.items():
            batches = pool.dataset.iter_batches(_BATCH_SIZE, self.device_context.device)
            self._check_descriptors(build_copy_index(batches), f"is among the {name} images")

    def check_lineage(self, manifest: SetManifest | None, model_path: Path | None) -> list[str]:
        """Check the models that generated or filtered a set.

        Args:
            manifest: The set's manifest, or None for another generator's directory.
            model_path: A model to take a copy index from, besides those in the workspace.

        Returns:
            The caveats that a reader of the results needs.

        Raises:
            UserError: If one of those models was trained on a test eye.
        """
        caveats, models = [], list(_iter_lineage(manifest)) if manifest else []
        if not (manifest and manifest.model):
            caveats.append("The set has no lineage, so its generator may have seen test images.")
        # The baseline cannot use ungraded photographs, even those of its own data.
        extra_counts = {}
        for role, model in models:
            is_same_data = is_trained_on(model, self.dataset.manifest)
            extra_counts[model.data.checksum] = model.data.ungraded_counts[0] + (
                0 if is_same_data else sum(model.data.training_counts)
            )
            if (descriptors := self._load_training_descriptors(model, model_path)) is not None:
                self._check_descriptors(descriptors, f"was seen by {role}")
            else:
                self._check_source_names(model, role)
                caveats.append(
                    f"The training photographs of {role} are not available, so only their source "
                    "names were checked against the test sets."
                )
        if any(isinstance(m, ModelLineage) and m.recipe.validation_fraction for _, m in models):
            caveats.append(
                "The generator's recipe made its own split, so it trained on validation images."
            )
        if extra_count := sum(extra_counts.values()):
            caveats.append(
                f"The synthetic images derive from {extra_count:,} real photographs besides the "
                "baseline's data, so a gain may come from that real data and not from synthesis."
            )
        return caveats

    def _load_training_descriptors(
        self, model: ModelReference, model_path: Path | None
    ) -> Tensor | None:
        """Return descriptors from the model's prepared data, else from its copy index, or None."""
        if dataset := find_training_dataset(self.workspace, model, self.dataset):
            reference = ReferenceDataset.open(dataset, _SEARCH_RESOLUTION, graded=False)
            return reference.load_descriptors(self.workspace)

        def is_same_model(manifest: ModelManifest) -> bool:
            return manifest.files == model.files

        if not (model_path and is_same_model(read_manifest(model_path, ModelManifest))):
            model_path = self.workspace.find_matching(ModelManifest, is_same_model)
        if model_path is None or is_published(model):
            return None
        checkpoint = Checkpoint(model_path, read_model(model_path)[0], self.device_context)
        return torch.cat(checkpoint.load_descriptors(COPY_INDEX))

    def _check_descriptors(self, descriptors: Tensor, finding: str) -> None:
        # Unaligned, as `prepare` deduplicates, so that a split made by `prepare` always passes.
        search = CopySearch(descriptors, 0, self.device_context, aligned=False)
        for name, pool in self.test_pools.items():
            batches = pool.dataset.iter_batches(_BATCH_SIZE, self.device_context.device)
            similarities = torch.cat([search(images.pixels).similarities for images in batches])
            if match_count := int((similarities > SAME_EYE_THRESHOLD).sum()):
                _, filename = pool.origins[int(similarities.argmax())]
                raise UserError(
                    f"The eye in {filename} {finding}, as are {match_count - 1} more of the test "
                    f"set {name!r}; test on other patients."
                )

    def _check_source_names(self, model: ModelReference, role: str) -> None:
        public = {source.name for source in model.data.sources if source.credit != "not stated"}
        official = _OFFICIALLY_SPLIT_SOURCES - set(self.dataset.manifest.auto_split_sources)
        for name, pool in self.test_pools.items():
            exempt = official if name == HELD_OUT else set()
            if shared := public & pool.source_names - exempt:
                raise UserError(
                    f"The test set {name!r} has images of {min(shared)}, on which {role} was "
                    "trained; test on another source, or prepare that model's data in this "
                    "workspace."
                )


def _iter_lineage(manifest: SetManifest) -> Iterator[tuple[str, ModelReference]]:
    """Yield the role and record of every model that influenced a set."""
    generator, filter_model = manifest.model, manifest.filter_model
    if generator and filter_model and generator.files == filter_model.files:
        filter_model = None
    for role, model in (("the generator", generator), ("the filter", filter_model)):
        if model:
            yield role, model
            yield from ((f"{role}'s parent", parent) for parent in model.parents)
    yield from (("an earlier filter", model) for model in manifest.earlier_filters)
