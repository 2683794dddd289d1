"""The `filter` command."""

from collections.abc import Mapping

from ..filters.fid_gate import FidGateOptions
from ..generation.filter_job import FilterJob
from ..generation.finalization import SetSummary, summarize_set
from ..ingest.dataset_import import DataSource, LabelSource, resolve_label_table
from ..ingest.directory_source import open_image_source
from ..model.checkpoint import read_model
from ..model.lookup import resolve_model
from ..runtime.device import translate_out_of_memory
from ..runtime.device_choice import apply_device_argument
from ..runtime.extractor_names import INCEPTION
from ..runtime.paths import PathLike
from ..storage.workspace import Workspace


class FilterResult(SetSummary):
    """A filtered set. `skipped` counts the unusable input files by reason."""

    skipped: dict[str, int]


@apply_device_argument
@translate_out_of_memory("use a model with a lower batch_size")
def filter(
    set: PathLike | None = None,
    *,
    model: PathLike | None = None,
    real: DataSource | None = None,
    labels: LabelSource | None = None,
    limits: Mapping[str, float] | None = None,
    no_balance: bool = False,
    max_fid: float | None = None,
    extractor: str = INCEPTION,
    device: str | None = None,
    out: PathLike | None = None,
    workspace: PathLike | None = None,
) -> FilterResult:
    """Apply a model's filters to existing images, and write those that pass as a balanced set.

    Args:
        set: A generated set, or a directory of another generator's images. By default the latest.
        model: The model whose filters apply. By default the set's own, or else the latest.
        real: Real photographs to search for copies, and the real data of the FID gate.
        labels: The label table of a directory, if it is not inside it.
        limits: Thresholds to replace, by filter name. A copy check's can only be lowered.
        no_balance: Keep every image that passes.
        max_fid: Fail the new set if its FID is higher. `inf` disables the recipe's limit.
        extractor: The feature extractor of the FID gate.
        device: "auto", "cpu", "cuda" or "cuda:N". By default CUDA if there is a GPU.
        out: The output directory. By default a new one in the workspace.
        workspace: The workspace directory.

    Returns:
        The new set's `path`, `counts`, `rejections` and `fid_gate` result.

    Raises:
        UserError: If an option is invalid, or no image of some grade passes.
    """
    gate_options, active_workspace = FidGateOptions(max_fid, real, extractor), Workspace(workspace)
    label_table = resolve_label_table(Workspace(workspace), labels)
    source = open_image_source(
        active_workspace.find_output("set", set),
        label_table,
        lambda: read_model(resolve_model(active_workspace, model))[0].classes,
    )
    job = FilterJob.resolve(
        source,
        active_workspace,
        gate_options,
        model=model,
        limits=limits or {},
        balance=not no_balance,
    )
    directory, manifest = job.run(active_workspace, out)
    active_workspace.set_latest("set", directory)
    return FilterResult(**summarize_set(directory, manifest), skipped=manifest.skipped)
