"""Recognition and download of the Hub repositories that arguments name."""

import re
from pathlib import Path
from typing import Literal

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from ..runtime.errors import UserError
from ..runtime.logging import log_info
from ..runtime.paths import PathLike

_REPOSITORY_ID = re.compile(r"(\w[\w.-]*)/\w[\w.-]*", re.ASCII)


def parse_repository_id(name: PathLike) -> str | None:
    """Return `name` if it has the form OWNER/NAME and OWNER is not a local directory."""
    # A typo in the name of a local directory must not send that name to the Hub.
    match = _REPOSITORY_ID.fullmatch(name if isinstance(name, str) else Path(name).as_posix())
    return match[0] if match and not Path(match[1]).is_dir() else None


def download_repository(
    repository_id: str, kind: Literal["model", "dataset"], patterns: list[str] | None = None
) -> Path:
    """Download the files that match `patterns` into the Hub client's cache, which works offline.

    Raises:
        UserError: If the repository is missing or gated, or the download fails.
    """
    log_info(f"Downloading {repository_id} from the Hub")
    try:
        return Path(snapshot_download(repository_id, repo_type=kind, allow_patterns=patterns))
    except GatedRepoError:  # A subclass of RepositoryNotFoundError.
        raise UserError(
            f"The {kind} {repository_id} is gated; request access on its Hub page, and run "
            "`hf auth login` with that account."
        ) from None
    except RepositoryNotFoundError:
        raise UserError(
            f"There is no {kind} at {repository_id}, locally or on the Hub; check the name, and "
            "for a private repository run `hf auth login`."
        ) from None
    except Exception as error:  # A failed download raises whatever the HTTP client does.
        raise UserError(
            f"{repository_id} is not a local directory, and could not be fetched from the Hub "
            f"({type(error).__name__}); check the name and the connection."
        ) from error
