"""Atomic replacement of the set or model in a Hub repository."""

import json
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from itertools import batched
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, DatasetCard, HfApi, get_token
from huggingface_hub.errors import RepositoryNotFoundError

from ..generation.card import INCOMPLETE_CARD
from ..runtime.errors import UserError
from ..runtime.logging import track_progress
from ..storage.atomic_io import JsonObject, read_json
from ..storage.manifests import CARD_FILENAME, MANIFEST_FILENAME, Manifest, OutputKind
from ..storage.outputs import get_manifest_kind
from ..storage.shards import SHARD_DIRECTORY

MAX_FILES_PER_COMMIT = 100
# The Xet client buffers most of the bytes of one upload call in memory.
_SHARDS_PER_UPLOAD = 4
# Lists the files of a multi-commit upload, so that the next upload can delete them after a failure.
PENDING_FILE = ".synthfundus-pending.json"
_METADATA_FILES = {CARD_FILENAME, MANIFEST_FILENAME}

_Operation = CommitOperationAdd | CommitOperationDelete


def create_hub_client() -> HfApi:
    """Return a Hub client, or raise `UserError` if no token is configured."""
    if get_token() is None:
        raise UserError(
            "There is no Hugging Face token; run `hf auth login` or set HF_TOKEN, or use --dry-run."
        )
    return HfApi()


class HubRepository:
    """A repository at its last observed commit, which is the required parent of the next commit.

    Args:
        api: The Hub client.
        repo_id: OWNER/NAME. The repository need not exist yet.
        public: Whether the upload may be public.
        kind: "set" or "model".

    Raises:
        UserError: An upload would overwrite or expose files that synthfundus did not write, or the
            repository is public and `public` is false.
    """

    def __init__(self, api: HfApi, repo_id: str, public: bool, kind: OutputKind) -> None:
        self._api, self.repo_id, self._public, self._kind = api, repo_id, public, kind
        self._repo_type = "dataset" if kind == "set" else "model"
        self.head: str | None = None
        self._files: set[str] = set()
        self._managed_files: set[str] = set()
        # Unparsed, because another program or release may have written it.
        self._remote_manifest: JsonObject = {}
        with suppress(RepositoryNotFoundError):
            self._refresh()

    @property
    def url(self) -> str:
        prefix = "datasets/" if self._kind == "set" else ""
        return f"{self._api.endpoint}/{prefix}{self.repo_id}"

    def replace_content(self, directory: Path, manifest: Manifest, message: str) -> None:
        """Upload the export in `directory`, so that readers see either it or the previous one."""
        if self.head is None:
            self._api.create_repo(
                self.repo_id, repo_type=self._repo_type, private=not self._public, exist_ok=True
            )
        # The state may have changed, and `private` is ignored if the repository already existed.
        self._refresh()
        names = [*manifest.files, CARD_FILENAME, MANIFEST_FILENAME]
        stale_files = sorted((self._managed_files & self._files) - set(names))
        shard_additions: list[CommitOperationAdd] = []
        other_additions: list[CommitOperationAdd] = []
        for name in names:
            is_shard = name.startswith(f"{SHARD_DIRECTORY}/")
            additions = shard_additions if is_shard else other_additions
            additions.append(CommitOperationAdd(name, directory / name))
        upload_batches = list(batched(shard_additions, _SHARDS_PER_UPLOAD))
        with track_progress("Uploading") as update_progress:
            for completed, batch in enumerate(upload_batches, 1):
                self._api.preupload_lfs_files(
                    self.repo_id, batch, repo_type=self._repo_type, free_memory=False
                )
                update_progress(completed, len(upload_batches))

        deletions = [CommitOperationDelete(name) for name in stale_files]
        commits: list[Sequence[_Operation]]
        if len(names) + len(stale_files) < MAX_FILES_PER_COMMIT:
            if PENDING_FILE in self._files:
                deletions.append(CommitOperationDelete(PENDING_FILE))
            commits = [[*shard_additions, *other_additions, *deletions]]
        else:
            pending = json.dumps({"files": [*stale_files, *manifest.files]}).encode()
            markers = [CommitOperationAdd(PENDING_FILE, pending)]
            if not self._remote_manifest:
                markers.append(CommitOperationAdd(CARD_FILENAME, INCOMPLETE_CARD.encode()))
            deletions.append(CommitOperationDelete(PENDING_FILE))
            shard_batches = batched(shard_additions, MAX_FILES_PER_COMMIT)
            deletion_batches = batched(deletions, MAX_FILES_PER_COMMIT)
            commits = [markers, *shard_batches, other_additions, *deletion_batches]
        try:
            for operations in commits:
                self._commit(operations, message)
        except Exception:
            self._refresh()  # A commit can time out and still succeed.
            local_manifest = read_json(directory / MANIFEST_FILENAME)
            if self._remote_manifest != local_manifest or PENDING_FILE in self._files:
                raise
        if self._public and self._is_private:
            self._api.update_repo_settings(self.repo_id, repo_type=self._repo_type, private=False)

    def _commit(self, operations: Sequence[_Operation], message: str) -> None:
        self.head = self._api.create_commit(
            self.repo_id,
            operations,
            commit_message=message,
            repo_type=self._repo_type,
            parent_commit=self.head,
        ).oid

    def _refresh(self) -> None:
        info = self._api.repo_info(self.repo_id, repo_type=self._repo_type)
        self.head, self._is_private = info.sha, info.private
        if not self._is_private and not self._public:
            raise UserError(
                f"{self.repo_id} is public; pass --public to publish there, or choose another "
                "--repo."
            )
        self._files = set(
            self._api.list_repo_files(self.repo_id, repo_type=self._repo_type, revision=self.head)
        )
        self._remote_manifest = self._download_json(MANIFEST_FILENAME)
        if not self._can_replace_card():
            raise UserError(
                f"{self.repo_id} holds a card or manifest that synthfundus did not write; "
                "choose another --repo."
            )
        self._managed_files = {
            *self._remote_manifest.get("files", ()),
            *self._download_json(PENDING_FILE).get("files", ()),
        }
        expected_files = self._managed_files | _METADATA_FILES | {PENDING_FILE, ".gitattributes"}
        if (user_files := self._files - expected_files) and self._is_private and self._public:
            raise UserError(
                f"--public would also expose {min(user_files)}, which synthfundus did not write; "
                f"make {self.repo_id} public yourself, or choose another --repo."
            )

    def _can_replace_card(self) -> bool:
        """Accept a synthfundus card, or the licence-only header that the Hub's web form writes."""
        if MANIFEST_FILENAME in self._files:
            return get_manifest_kind(self._remote_manifest) == self._kind
        if CARD_FILENAME not in self._files:
            return True
        text = self._download_text(CARD_FILENAME)
        card = DatasetCard(text)
        is_license_only = not card.text.strip() and set(card.data.to_dict()) <= {"license"}
        return text == INCOMPLETE_CARD or is_license_only

    def _download_text(self, name: str) -> str:
        with tempfile.TemporaryDirectory() as cache:
            path = self._api.hf_hub_download(
                self.repo_id, name, repo_type=self._repo_type, revision=self.head, cache_dir=cache
            )
            return Path(path).read_text("utf-8")

    def _download_json(self, name: str) -> JsonObject:
        with suppress(ValueError):
            content = json.loads(self._download_text(name)) if name in self._files else None
            if isinstance(content, dict):
                return content
        return {}
