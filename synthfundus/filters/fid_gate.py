"""The FID gate. FID describes a distribution, so a set passes or fails as a whole."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path

import pyarrow.parquet as pq
import torch

from ..datasets.images import collate_images, decode_samples
from ..features.comparison import PatientSplits, compare_features
from ..features.extractor import FeatureExtractor
from ..features.reference import ReferenceDataset
from ..ingest.dataset_import import DataSource
from ..ingest.lookup import resolve_reference_dataset
from ..runtime.device import DeviceContext
from ..runtime.errors import UserError
from ..runtime.logging import track_progress
from ..storage.checksums import compute_fingerprint
from ..storage.manifests import FidGateResult, ModelLineage
from ..storage.shards import read_column, read_samples
from ..storage.tensor_io import TensorDict, write_batch_rows
from ..storage.workspace import Workspace

# A set's shards -> the result for its manifest, or None to clear an earlier result.
FidGate = Callable[[list[Path]], FidGateResult | None]


@dataclass(frozen=True)
class FidGateOptions:
    """A command's `--max-fid`, `--real` and `--extractor`."""

    max_fid: float | None
    real: DataSource | None
    extractor: str

    def __post_init__(self) -> None:
        if self.max_fid is not None and not self.max_fid > 0:
            raise UserError(f"--max-fid must be greater than 0, got {self.max_fid:g}.")

    def build_gate(
        self,
        workspace: Workspace,
        model: ModelLineage,
        resolution: int,
        grade_counts: Sequence[int],
        device_context: DeviceContext,
        graded: bool,
    ) -> FidGate | None:
        """Build the gate before the set is generated, so that a gate that cannot run fails early.

        Args:
            workspace: Where the real images are found and their features cached.
            model: Supplies the default `filters.max_fid` and the default real images.
            resolution: The set's resolution.
            grade_counts: The number of images that the set will have of each grade.
            device_context: Where the feature extractor runs.
            graded: Whether the set has grades.

        Returns:
            The gate, or None if neither the options nor the recipe set a limit.

        Raises:
            UserError: If there are too few generated or real images to measure FID.
        """
        max_fid = self.max_fid or model.recipe.filters.max_fid
        if max_fid is None:
            return None
        if max_fid == math.inf:
            return lambda _: None
        dataset = resolve_reference_dataset(workspace, self.real, resolution, model)
        if graded:
            model.recipe.classes.check_matches(dataset.classes, dataset.path)
        reference = ReferenceDataset.open(dataset, resolution, graded)
        splits = PatientSplits.create(reference.grades, reference.groups)
        problem = splits.explain_shortage("fid", grade_counts)
        if not problem and (scarce_grades := splits.find_scarce_grades(grade_counts)):
            problem = f"lacks real images of grade {scarce_grades[0]}"
        if problem:
            raise UserError(
                f"The FID gate {problem}; use more images, or disable it with --max-fid inf."
            )
        extractor = FeatureExtractor(self.extractor, device_context)
        return partial(_run_gate, max_fid, reference, splits, extractor, workspace)


def _run_gate(
    max_fid: float,
    reference: ReferenceDataset,
    splits: PatientSplits,
    extractor: FeatureExtractor,
    workspace: Workspace,
    shards: list[Path],
) -> FidGateResult:
    """A set whose FID cannot be measured fails."""
    real_features = reference.load_features(extractor, workspace)["features"]
    count = sum(pq.read_metadata(shard).num_rows for shard in shards)
    # A set without grades is one class.
    grades = torch.tensor(read_column(shards, "label") if reference.graded else [0] * count)
    columns: TensorDict = {}
    images = decode_samples(read_samples(shards), reference.resolution)
    with track_progress("Measuring FID") as update_progress:
        for batch in batched(images, extractor.batch_size):
            features = extractor(collate_images(batch, extractor.device_context.device))["features"]
            write_batch_rows(columns, {"features": features}, batch[0].index, count)
            update_progress(batch[-1].index + 1, count)
    comparison = compare_features(columns["features"], grades, real_features, splits)
    fid = comparison["fid"]
    return FidGateResult(
        passed=fid["value"] is not None and fid["value"] <= max_fid,
        max_fid=max_fid,
        fid=fid["value"],
        floor=fid["floor"],
        reason=fid["reason"],
        sample_size=comparison["sample_size"],
        extractor=extractor.name,
        real=compute_fingerprint(reference.manifest.files),
    )
