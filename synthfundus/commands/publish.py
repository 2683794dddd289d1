"""The `publish` command."""

from collections.abc import Sequence
from pathlib import Path

from ..model.lookup import resolve_model
from ..publishing.release import PublishResult, ReleaseOptions, publish_model, publish_set
from ..publishing.release_checks import DEFAULT_COPY_SAMPLE
from ..runtime.device_choice import apply_device_argument
from ..runtime.errors import UserError
from ..runtime.paths import PathLike
from ..storage.manifests import CounterfactualManifest, DataManifest, Manifest, ReportManifest
from ..storage.outputs import get_output_kind, read_manifest, verify_files
from ..storage.workspace import Workspace

# The kinds of output that can contain real photographs.
_PRIVATE_SCHEMAS: dict[str | None, type[Manifest]] = {
    "data": DataManifest,
    "counterfactual": CounterfactualManifest,
    "report": ReportManifest,
}


@apply_device_argument
def publish(
    set: PathLike | None = None,
    *,
    model: PathLike | None = None,
    repo: str | None = None,
    format: str = "parquet",
    license: str | None = None,
    public: bool = False,
    override: str | Sequence[str] | None = None,
    copy_sample: int | None = None,
    dry_run: bool = False,
    device: str | None = None,
    out: PathLike | None = None,
    workspace: PathLike | None = None,
) -> PublishResult:
    """Verify a set or a model, and upload it atomically to the Hugging Face Hub.

    Args:
        set: A set's directory or name. Default: the latest set.
        model: Publish this model instead of a set, without its copy index.
        repo: OWNER/NAME. Default: the token's user and the set's or model's name.
        format: The set's shard format: `parquet` or `webdataset`.
        license: A Hub licence id, such as `cc-by-sa-4.0`.
        public: Make the repository public, which requires a licence.
        override: The objections to a public release to override: `license` if the sources' terms
            are not known to allow the licence, and `verdict` for a "Do not use" verdict. The card
            then opens with a notice.
        copy_sample: The number of images on which to measure a model's copy rate. Default: 1,000.
        dry_run: Build and verify the export offline, and list the objections to an upload.
        device: "auto", "cpu", "cuda" or "cuda:N". By default CUDA if there is a GPU.
        out: A directory in which to keep the export.
        workspace: The workspace directory.

    Returns:
        The `repo` and its `url`, the `files`, the sources' `terms`, a dry run's `objections`, and
        the export's `path` if it was kept.

    Raises:
        UserError: A release check objects, or the export or the upload fails.
    """
    store = Workspace(workspace)
    options = ReleaseOptions(
        repo=repo,
        format=format,
        license=license,
        public=public,
        override=[override] if isinstance(override, str) else override or (),
        dry_run=dry_run,
        output_directory=Path(out).expanduser().resolve() if out else None,
        staging_directory=store.root / "exports",
    )
    if model is not None:
        if set is not None:
            raise UserError("A set and a model need separate repositories; publish one at a time.")
        if format != "parquet":
            raise UserError(f"--format {format} applies only to sets; a model is safetensors.")
        copy_sample = DEFAULT_COPY_SAMPLE if copy_sample is None else copy_sample
        return publish_model(resolve_model(store, model), options, copy_sample)
    if copy_sample is not None:
        raise UserError(f"--copy-sample {copy_sample} applies only to models; add --model.")
    source = store.find_output("set", set)
    if schema := _PRIVATE_SCHEMAS.get(get_output_kind(source)):
        objection = f"{source} may show real photographs; publish a set that `generate` wrote."
        if not dry_run:
            raise UserError(objection)
        verify_files(source, read_manifest(source, schema))
        return {"dry_run": True, "objections": [objection], "files": [], "path": None}
    return publish_set(source, options)
