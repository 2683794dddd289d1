"""The release procedure for sets and models: check, export, verify and upload."""

import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NotRequired, TypedDict, cast

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from ..generation.planning import validate_image_count
from ..model.lineage import get_inherited_license
from ..runtime.errors import UserError
from ..runtime.logging import log_info
from ..storage.checksums import compute_fingerprint
from ..storage.manifests import (
    CARD_FILENAME,
    MANIFEST_FILENAME,
    ModelManifest,
    OutputKind,
    SetManifest,
)
from ..storage.outputs import get_output_kind, read_manifest
from .card_notices import prepend_notices
from .formats import FORMATS
from .hub import HubRepository, create_hub_client
from .hub_errors import call_with_retry
from .licenses import HUB_LICENSES
from .model_export import export_model
from .release_checks import (
    DEFAULT_COPY_SAMPLE,
    SourceTerms,
    check_license_id,
    check_license_terms,
    check_public_model,
    check_set,
    check_verdict,
    find_license_conflicts,
    format_source_terms,
    list_source_terms,
    resolve_model_license,
)
from .set_export import export_set

_OVERRIDABLE_CHECKS = ("license", "verdict")


class CopyRateResult(TypedDict):
    """A model manifest's `CopyRate`."""

    count: int
    flagged: dict[str, int]
    same_eye: int
    highest: float


class PublishResult(TypedDict):
    """The outcome of a release.

    `objections` is empty unless `dry_run`. `path` is None if the export was temporary. A dry run
    on real photographs has only the required keys, and no `files`.
    """

    dry_run: bool
    objections: list[str]
    files: list[str]
    path: str | None
    repo: NotRequired[str | None]
    url: NotRequired[str | None]
    commit: NotRequired[str | None]
    private: NotRequired[bool]
    format: NotRequired[str]
    terms: NotRequired[list[str]]
    bytes: NotRequired[int]
    count: NotRequired[int]
    copy_rate: NotRequired[CopyRateResult]


@dataclass(frozen=True)
class ReleaseOptions:
    """The options of a release.

    Attributes:
        repo: OWNER/NAME, or NAME under the token's user. None derives a name from the source.
        format: A set's shard format.
        license: A Hub licence id.
        public: Whether the repository is public.
        override: The checks of a public release to skip: `license` and `verdict`.
        dry_run: Only build and verify the export, and list objections instead of raising them.
        output_directory: Where to keep the export.
        staging_directory: The parent of the export if `output_directory` is None. The export is
            kept there only in a dry run.

    Raises:
        UserError: `repo`, `format` or `override` is invalid.
    """

    repo: str | None = None
    format: str = "parquet"
    license: str | None = None
    public: bool = False
    override: Collection[str] = ()
    dry_run: bool = False
    output_directory: Path | None = None
    staging_directory: Path = Path(tempfile.gettempdir())

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            raise UserError(f"--format must be {' or '.join(FORMATS)}, got {self.format!r}.")
        for name in self.override:
            if name not in _OVERRIDABLE_CHECKS:
                raise UserError(
                    f"--override must be {' or '.join(_OVERRIDABLE_CHECKS)}, got {name!r}."
                )
        if self.repo is not None:
            _validate_repo_id(self.repo)


def publish_set(source: Path, options: ReleaseOptions) -> PublishResult:
    """Release the set in `source`.

    Raises:
        UserError: A release check objects, or the export or the upload fails.
    """
    if get_output_kind(source) == "model":
        raise UserError(f"{source} is a model; publish it with --model.")
    manifest = read_manifest(source, SetManifest)
    if manifest.exported:
        raise UserError(f"{source} is already an export; publish the set that it was made from.")
    release = _Release(options, options.license, list_source_terms(manifest.model))
    release.add_objections(check_set(source, manifest))
    release.check_license()
    if options.public and "verdict" not in options.override:
        release.add_objections(check_verdict(source, manifest))
    release.connect("set", source.name)
    manifest = release.update_manifest(manifest).model_copy(update={"format": options.format})
    with release.open_export_directory(source, manifest) as directory:
        manifest = export_set(source, manifest, directory)
        result = release.upload(directory, manifest, f"Publish {manifest.count} synthetic images")
    result["count"] = manifest.count
    return result


def publish_model(
    source: Path, options: ReleaseOptions, copy_sample: int = DEFAULT_COPY_SAMPLE
) -> PublishResult:
    """Release the model in `source`, after measuring its copy rate on `copy_sample` images.

    Raises:
        UserError: A release check objects, or the export or the upload fails.
    """
    validate_image_count(copy_sample, "--copy-sample")
    manifest = read_manifest(source, ModelManifest)
    license_id = resolve_model_license(manifest, options.license)
    terms = list_source_terms(manifest)
    if inherited_license := get_inherited_license(manifest):
        terms.append(("the published weights", inherited_license))
    release = _Release(options, license_id, terms)
    release.check_license()
    # Not the directory's name, which is a commit hash for a downloaded model.
    release.connect("model", f"{manifest.recipe.name}-{compute_fingerprint(manifest.files)[:8]}")
    manifest = release.update_manifest(manifest)
    with release.open_export_directory(source, manifest) as directory:
        manifest = export_model(source, manifest, directory, copy_sample)
        if options.public:
            release.add_objections(check_public_model(manifest))
        result = release.upload(directory, manifest, "Publish a model")
    if manifest.copy_rate:
        result["copy_rate"] = cast(CopyRateResult, manifest.copy_rate.model_dump(mode="json"))
    return result


class _Release:
    """The state of one release: its objections and its destination."""

    def __init__(self, options: ReleaseOptions, license_id: str | None, terms: SourceTerms) -> None:
        self._options, self._license, self._terms = options, license_id, terms
        self._objections: list[str] = []
        self._license_conflicts: list[str] = []
        self._repo_id = options.repo
        self._repository: HubRepository | None = None

    def add_objections(self, objections: list[str]) -> None:
        if objections and not self._options.dry_run:
            raise UserError(objections[0])
        self._objections += objections

    def check_license(self) -> None:
        options, license_id = self._options, self._license
        self.add_objections(check_license_id(license_id, options.public, self._terms))
        if options.public and license_id in HUB_LICENSES:
            self._license_conflicts = find_license_conflicts(license_id, self._terms)
            if "license" not in options.override:
                self.add_objections(check_license_terms(license_id, self._terms))
            terms = "; ".join(format_source_terms(self._terms))
            log_info(f"Public release under {license_id}. Source terms: {terms}.")

    def connect(self, kind: OutputKind, default_name: str) -> None:
        """Inspect the repository before the export, so that a conflict is reported early."""
        if self._options.dry_run:
            return
        api, name = create_hub_client(), self._options.repo or default_name
        _validate_repo_id(name)
        self._repo_id = name if "/" in name else f"{call_with_retry(api.whoami)['name']}/{name}"
        self._repository = call_with_retry(
            partial(HubRepository, api, self._repo_id, self._options.public, kind)
        )

    def update_manifest[Schema: (SetManifest, ModelManifest)](self, manifest: Schema) -> Schema:
        fields = {"license": self._license, "repo": self._repo_id, "exported": True}
        return manifest.model_copy(update=fields)

    @contextmanager
    def open_export_directory(
        self, source: Path, manifest: SetManifest | ModelManifest
    ) -> Iterator[Path]:
        parent = self._options.staging_directory
        if self._options.output_directory:
            yield self._options.output_directory
        elif self._options.dry_run:
            yield parent / f"{source.name}-{manifest.format}-{compute_fingerprint(manifest)[:8]}"
        else:
            parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=parent) as directory:
                yield Path(directory)

    def upload(
        self, directory: Path, manifest: SetManifest | ModelManifest, message: str
    ) -> PublishResult:
        options, repository = self._options, self._repository
        failure = manifest.failed_evaluation if isinstance(manifest, SetManifest) else None
        prepend_notices(directory / CARD_FILENAME, failure, self._license_conflicts)
        if repository:
            call_with_retry(partial(repository.replace_content, directory, manifest, message))
        files = [*manifest.files, CARD_FILENAME, MANIFEST_FILENAME]
        return {
            "repo": self._repo_id,
            "url": repository.url if repository else None,
            "commit": repository.head if repository else None,
            "private": not options.public,
            "dry_run": options.dry_run,
            "format": manifest.format,
            "terms": format_source_terms(self._terms),
            "objections": self._objections,
            "files": files,
            "bytes": sum((directory / name).stat().st_size for name in files),
            "path": str(directory) if options.dry_run or options.output_directory else None,
        }


def _validate_repo_id(repo_id: str) -> None:
    try:
        validate_repo_id(repo_id)
    except HFValidationError:
        raise UserError(
            f"{repo_id!r} is not a valid repository id; "
            "pass --repo OWNER/NAME in letters, digits and hyphens."
        ) from None
