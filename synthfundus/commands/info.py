"""The `info` command."""

from pathlib import Path
from typing import TypedDict

from ..generation.results_file import read_results
from ..runtime.errors import UserError
from ..runtime.paths import PathLike
from ..storage.atomic_io import JsonObject
from ..storage.inventory import MANIFEST_TYPES, describe_output, list_lineage
from ..storage.manifests import OutputKind
from ..storage.outputs import get_output_kind, read_manifest
from ..storage.starter import STARTER_DIRECTORY
from ..storage.workspace import Workspace


class InfoResult(TypedDict):
    """One output. `manifest` and `results` have the formats of the files of those names."""

    kind: OutputKind
    path: str
    description: str
    lineage: list[str]
    manifest: JsonObject
    results: JsonObject


def info(name: PathLike, *, workspace: PathLike | None = None) -> InfoResult:
    """Show the lineage and metrics of prepared data, a model or a set.

    Args:
        name: A name in the workspace, a directory, or "starter".
        workspace: The workspace directory.

    Returns:
        Its `kind`, `path` and `description`, its `lineage` as lines of text, its `manifest` in the
        current format, and the `results` of `evaluate` and `benchmark grading` for a set.

    Raises:
        UserError: If `name` denotes no complete output, or more than one.
    """
    active_workspace = Workspace(workspace)
    directory, kind = _find_output(active_workspace, name)
    manifest = read_manifest(directory, MANIFEST_TYPES[kind])
    return {
        "kind": kind,
        "path": str(directory),
        "description": describe_output(manifest),
        "lineage": list_lineage(manifest, active_workspace),
        "manifest": manifest.model_dump(mode="json"),
        "results": read_results(directory).model_dump(mode="json") if kind == "set" else {},
    }


def _find_output(workspace: Workspace, name: PathLike) -> tuple[Path, OutputKind]:
    candidates = {workspace.resolve_path(kind, name) for kind in MANIFEST_TYPES}
    # `list` also shows a latest output that lies outside the workspace, by its name.
    latest_paths = filter(None, map(workspace.get_latest, MANIFEST_TYPES))
    candidates |= {path for path in latest_paths if path.name == name}
    matches = [
        (path, kind)
        for path in sorted(candidates)
        if (kind := get_output_kind(path)) and kind in MANIFEST_TYPES
    ]
    if len(matches) > 1:
        paths = " and ".join(str(path) for path, _ in matches)
        raise UserError(f"{name} names both {paths}; give one of those paths.")
    if matches:
        return matches[0]
    if name == STARTER_DIRECTORY.name:
        return STARTER_DIRECTORY, "model"
    raise UserError(f"{name} is not prepared data, a model or a set; see `synthfundus list`.")
