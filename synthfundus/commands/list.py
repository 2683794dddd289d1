"""The `list` command."""

from ..runtime.paths import PathLike
from ..storage.inventory import Inventory, list_outputs
from ..storage.workspace import Workspace


def list(*, workspace: PathLike | None = None) -> Inventory:
    """List the workspace's prepared data, models and sets.

    Args:
        workspace: The workspace directory.

    Returns:
        The `workspace` and its `outputs`, oldest first within each kind. Each has its `kind`,
        `name`, `path`, `modified` time, a `description`, and whether it is the `latest`.
    """
    return list_outputs(Workspace(workspace))
