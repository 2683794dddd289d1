"""Resolves a model argument to a directory: local, the bundled starter, or from the Hub."""

from collections.abc import Callable
from pathlib import Path

from ..runtime.logging import log_info
from ..runtime.paths import PathLike
from ..storage.hub_download import download_repository, parse_repository_id
from ..storage.manifests import CARD_FILENAME, MANIFEST_FILENAME, ModelManifest
from ..storage.recipe_files import RECIPE_FILENAME
from ..storage.starter import STARTER_DIRECTORY, read_starter_manifest
from ..storage.workspace import Workspace

_MODEL_FILE_PATTERNS = [MANIFEST_FILENAME, CARD_FILENAME, RECIPE_FILENAME, "*.safetensors"]


def resolve_model(
    workspace: Workspace,
    model: PathLike | None,
    prefer: Callable[[ModelManifest], bool] | None = None,
) -> Path:
    """Return the directory of a model, downloading it if necessary.

    Args:
        workspace: Where names and the latest model are looked up.
        model: A path, a name in the workspace, `starter` or a Hub repository ID. None selects a
            model that satisfies `prefer`, else the workspace's latest, else the starter.
        prefer: A predicate on manifests.

    Raises:
        UserError: If there is no such model, or the download fails.
    """
    if model is None:
        prefers_starter = (
            prefer is not None
            and not workspace.find_matching(ModelManifest, prefer)
            and prefer(read_starter_manifest())
        )
        if prefers_starter or not workspace.has_latest("model"):
            log_info("Using the bundled starter model")
            return STARTER_DIRECTORY
        if prefer:
            return workspace.find_preferred(ModelManifest, None, prefer)
    elif not workspace.resolve_path("model", model).exists():
        if model == STARTER_DIRECTORY.name:
            return STARTER_DIRECTORY
        if isinstance(model, str) and (repository_id := parse_repository_id(model)):
            return download_repository(repository_id, "model", _MODEL_FILE_PATTERNS)
    return workspace.find_output("model", model)
