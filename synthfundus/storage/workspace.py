"""The workspace: the default location of outputs, and a record of the latest of each kind."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from ..runtime.errors import UserError
from ..runtime.logging import log_info
from ..runtime.paths import PathLike
from .atomic_io import read_json, write_json
from .manifests import KIND_COMMANDS, KIND_DESCRIPTIONS, Manifest, OutputKind
from .outputs import read_manifest

_SUBDIRECTORIES: dict[OutputKind, str] = {
    "data": "data",
    "model": "models",
    "set": "sets",
    "report": "reports",
    "counterfactual": "counterfactuals",
    "export": "exports",
}


class Workspace:
    """A directory with one subdirectory per kind of output, and a cache.

    Args:
        root: By default `$SYNTHFUNDUS_WORKSPACE`, else `./synthfundus-work`.
    """

    def __init__(self, root: PathLike | None = None) -> None:
        root = root or os.environ.get("SYNTHFUNDUS_WORKSPACE") or "synthfundus-work"
        self.root = Path(root).expanduser().resolve()
        self.cache_directory = self.root / "cache"
        self._latest_path = self.root / "latest.json"

    def get_output_directory(self, kind: OutputKind, name: str, out: PathLike | None) -> Path:
        """Return `out` if given, else the directory called `name` in the workspace."""
        return Path(out).expanduser().resolve() if out else self.root / _SUBDIRECTORIES[kind] / name

    def set_latest(self, kind: OutputKind, directory: Path) -> None:
        """Make `directory` the default input of its kind for later commands."""
        if directory.is_relative_to(self.root):  # A relative path survives a move of the workspace.
            directory = directory.relative_to(self.root)
        self.root.mkdir(parents=True, exist_ok=True)
        with FileLock(self.root / ".latest.lock"):
            write_json(self._latest_path, {**self._read_latest(), kind: str(directory)})

    def has_latest(self, kind: OutputKind) -> bool:
        """Return whether any output of `kind` has been recorded as the latest."""
        return kind in self._read_latest()

    def get_latest(self, kind: OutputKind) -> Path | None:
        """Return the directory of the latest output of `kind`, if there is one."""
        latest = self._read_latest().get(kind)
        return None if latest is None else self.root / latest

    def list_directories(self, kind: OutputKind) -> list[Path]:
        """Return the latest output of `kind`, wherever it is, and then the workspace's others."""
        paths = self.get_latest(kind), *sorted((self.root / _SUBDIRECTORIES[kind]).glob("*"))
        return [path for path in dict.fromkeys(paths) if path]

    def resolve_path(self, kind: OutputKind, name_or_path: PathLike) -> Path:
        """Interpret `name_or_path` as a path if that exists, else as a name in the workspace."""
        path = Path(name_or_path).expanduser()
        return (path if path.exists() else self.root / _SUBDIRECTORIES[kind] / path).resolve()

    def find_output(self, kind: OutputKind, name_or_path: PathLike | None) -> Path:
        """Return the directory that `name_or_path` denotes, or the latest if it is None.

        Raises:
            UserError: There is no such directory.
        """
        description = KIND_DESCRIPTIONS[kind]
        if name_or_path is None:
            if (name_or_path := self.get_latest(kind)) is None:
                raise UserError(
                    f"There is no {description} in {self.root} yet; create one with "
                    f"`synthfundus {KIND_COMMANDS[kind]}`, or give its directory."
                )
            log_info(f"Using the latest {description}: {name_or_path}")
        directory = self.resolve_path(kind, name_or_path)
        if not directory.is_dir():
            raise UserError(f"There is no {description} at {name_or_path}; check the path or name.")
        return directory

    def find_preferred[Schema: Manifest](
        self,
        schema: type[Schema],
        name_or_path: PathLike | None,
        predicate: Callable[[Schema], bool] | None,
    ) -> Path:
        """Like `find_output`, but an output that satisfies `predicate` precedes the latest."""
        kind = schema.get_kind()
        if name_or_path is None and predicate and (match := self.find_matching(schema, predicate)):
            log_info(f"Using the {KIND_DESCRIPTIONS[kind]} that the lineage names: {match}")
            return match.resolve()
        return self.find_output(kind, name_or_path)

    def find_matching[Schema: Manifest](
        self, schema: type[Schema], predicate: Callable[[Schema], bool]
    ) -> Path | None:
        """Return a complete output whose manifest meets `predicate`, preferably the latest."""
        for directory in self.list_directories(schema.get_kind()):
            with suppress(UserError):  # Unfinished and foreign directories are not candidates.
                if predicate(read_manifest(directory, schema)):
                    return directory
        return None

    def _read_latest(self) -> dict[str, str]:
        return read_json(self._latest_path) if self._latest_path.exists() else {}
