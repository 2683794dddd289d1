"""Resolution of a command's data argument to prepared data."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..datasets.prepared import PreparedDataset
from ..runtime.errors import UserError
from ..runtime.grades import ICDR, LabelScale
from ..storage.checksums import compute_fingerprint
from ..storage.hub_download import parse_repository_id
from ..storage.manifests import DataManifest, ModelLineage, ModelReference
from ..storage.outputs import get_output_kind, read_manifest, verify_files
from ..storage.workspace import Workspace
from .attribution import load_terms
from .dataset_import import DataSource, LabelSource, resolve_label_table, resolve_source_directory
from .pipeline import Resolutions, plan_preparation, run_preparation
from .resolution import LabelOptions

# Raw photographs are prepared no larger for a comparison, which would only downscale them again.
_MAX_REFERENCE_RESOLUTION = 256


def resolve_dataset(
    workspace: Workspace,
    sources: Sequence[DataSource],
    resolution: int | Resolutions,
    labels: LabelSource | None = None,
    *,
    classes: LabelScale = ICDR,
    set_latest: bool = False,
    keep_unlabelled: bool = False,
) -> PreparedDataset:
    """Return the prepared data that `sources` denote.

    Args:
        workspace: Where raw sources are prepared.
        sources: One prepared data set, or raw sources, or nothing for the latest data.
        resolution: The resolution at which raw directories are prepared.
        labels: The label table of raw directories.
        classes: The label scale of raw directories.
        set_latest: Whether data prepared from raw directories is an output of the command, and so
            becomes the workspace's latest.
        keep_unlabelled: Whether to accept raw directories that have neither grades nor masks.

    Raises:
        UserError: The data is missing, corrupt or cannot be prepared.
    """
    if dataset := _find_prepared(workspace, sources, labels):
        return dataset
    dataset = _prepare_sources(
        workspace, workspace, sources, resolution, labels, classes, keep_unlabelled
    )
    if set_latest:
        workspace.set_latest("data", dataset.path)
    return dataset


def resolve_cached_dataset(
    workspace: Workspace,
    sources: Sequence[DataSource],
    resolution: int | Resolutions,
    labels: LabelSource | None = None,
    classes: LabelScale = ICDR,
) -> PreparedDataset:
    """Like `resolve_dataset`, but prepare into the workspace's cache."""
    cache = Workspace(workspace.cache_directory)
    return _find_prepared(workspace, sources, labels) or _prepare_sources(
        workspace, cache, sources, resolution, labels, classes
    )


def resolve_reference_dataset(
    workspace: Workspace, source: DataSource | None, resolution: int, model: ModelLineage | None
) -> PreparedDataset:
    """Return the real data to compare with.

    Args:
        workspace: The workspace, whose latest data does not change.
        source: Prepared data or a raw directory. With None, the training data of `model` if the
            workspace has it, and otherwise the latest data.
        resolution: The resolution of the comparison.
        model: The generator, if it is known.
    """
    is_training_data = partial(is_trained_on, model)
    if source is None:
        return PreparedDataset.open(workspace.find_preferred(DataManifest, None, is_training_data))
    if get_output_kind(directory := resolve_real_path(workspace, source)):
        return PreparedDataset.open(directory)
    # At the resolution of the model's training data, the same photographs get the same checksum.
    if training_directory := workspace.find_matching(DataManifest, is_training_data):
        resolution = read_manifest(training_directory, DataManifest).size
    else:
        resolution = model.recipe.size if model else min(resolution, _MAX_REFERENCE_RESOLUTION)
    classes = model.recipe.classes if model else ICDR
    return resolve_cached_dataset(workspace, [directory], resolution, classes=classes)


def get_reference_classes(workspace: Workspace, real: DataSource | None) -> LabelScale:
    """Return the label scale of `real`, or of the latest data. That of a raw source is ICDR."""
    if real is None and not workspace.has_latest("data"):
        return ICDR
    path = (
        workspace.find_output("data", None) if real is None else resolve_real_path(workspace, real)
    )
    return PreparedDataset.open(path).classes if get_output_kind(path) else ICDR


def resolve_real_path(workspace: Workspace, real: DataSource) -> Path:
    """Return the directory that `--real` names, or raise `UserError` if there is none."""
    if isinstance(real, str | os.PathLike):
        if (directory := workspace.resolve_path("data", real)).is_dir():
            real = directory
        elif not parse_repository_id(real):
            raise UserError(
                f"--real {real} does not exist; give prepared data, a directory of photographs or "
                "a Hub dataset id."
            )
    return resolve_source_directory(workspace, real)


def is_trained_on(model: ModelReference | None, data: DataManifest) -> bool:
    """Return whether `model` was trained on the prepared data with the manifest `data`."""
    return model is not None and model.data.checksum == compute_fingerprint(data.files)


def resolve_source_directories(workspace: Workspace, sources: Sequence[DataSource]) -> list[Path]:
    """Return the distinct directories of image files for raw `sources`, in sorted order."""
    return sorted({resolve_source_directory(workspace, source) for source in sources})


def _find_prepared(
    workspace: Workspace, sources: Sequence[DataSource], labels: LabelSource | None
) -> PreparedDataset | None:
    """Return the verified prepared data that `sources` denote, or None if they are raw."""
    if labels is not None and not sources:
        raise UserError("--labels needs the directory of its photographs; pass that too.")
    if sources:
        names = (source for source in sources if isinstance(source, str | os.PathLike))
        directories = (workspace.resolve_path("data", name) for name in names)
        directory = next(filter(get_output_kind, directories), None)
    else:
        directory = workspace.find_output("data", None)
    if directory is None:
        return None
    if len(sources) > 1 or labels is not None:
        raise UserError(
            f"{directory} is already prepared; pass it alone, or prepare all the raw directories "
            "together."
        )
    dataset = PreparedDataset.open(directory)
    verify_files(directory, dataset.manifest)
    return dataset


def _prepare_sources(
    workspace: Workspace,
    destination: Workspace,
    sources: Sequence[DataSource],
    resolution: int | Resolutions,
    labels: LabelSource | None,
    classes: LabelScale,
    keep_unlabelled: bool = False,
) -> PreparedDataset:
    directories = resolve_source_directories(workspace, sources)
    options = LabelOptions.for_classes(resolve_label_table(workspace, labels), classes)
    options = replace(options, keep_unlabelled=keep_unlabelled)
    plan = plan_preparation(directories, options, resolution, load_terms(workspace, directories))
    return run_preparation(plan, destination)
