"""The `sweep` command."""

from typing import cast

from ..evaluation.sweep import SweepReport, score_severities, write_sweep_plot, write_sweep_samples
from ..metrics.ordinal import round_to_grades
from ..model.checkpoint import Checkpoint, read_model
from ..model.lookup import resolve_model
from ..runtime.device import select_device, translate_out_of_memory
from ..runtime.device_choice import apply_device_argument
from ..runtime.errors import UserError
from ..runtime.paths import PathLike
from ..storage.atomic_io import read_json, write_json
from ..storage.checksums import compute_fingerprint
from ..storage.manifests import ReportManifest
from ..storage.outputs import finalize_output, lock_output_directory, read_manifest, verify_files
from ..storage.workspace import Workspace


class SweepResult(SweepReport):
    """The content of sweep.json, and the `path` of its directory."""

    path: str


@apply_device_argument
@translate_out_of_memory("use a model with a lower batch_size")
def sweep(
    *,
    model: PathLike | None = None,
    n: int = 64,
    divisions: int = 4,
    guidance: float | None = None,
    seed: int = 0,
    device: str | None = None,
    out: PathLike | None = None,
    workspace: PathLike | None = None,
) -> SweepResult:
    """Sample at fractional severities, and plot the grades that the model's grader predicts.

    Args:
        model: A model directory, name or Hub id. Default: the latest model, else the starter.
        n: The number of unfiltered images per severity, from 1 to 10,000.
        divisions: The number of severity steps between adjacent grades, from 1 to 20.
        guidance: The classifier-free guidance scale. Default: the model's.
        seed: The sampling seed.
        device: "auto", "cpu", "cuda" or "cuda:N". By default CUDA if there is a GPU.
        out: The output directory. Default: one in the workspace.
        workspace: The workspace directory.

    Returns:
        The output `path`, the `severities`, and the `proportions` of each grade at each severity.

    Raises:
        UserError: If an option is out of range, or the model has no fractional severities.
    """
    for option, value, maximum in (("--n", n, 10_000), ("--divisions", divisions, 20)):
        if value not in range(1, maximum + 1):
            raise UserError(f"{option} must be between 1 and {maximum:,}, got {value}.")
    store = Workspace(workspace)
    model_directory = resolve_model(store, model)
    recipe, manifest = read_model(model_directory)
    recipe = recipe.with_sampling(guidance=guidance)
    severities = [step / divisions for step in range(recipe.classes.max_grade * divisions + 1)]
    recipe.check_severities(severities)
    checkpoint = Checkpoint(model_directory, recipe, select_device(recipe.precision))

    sampling = recipe.describe_sampler().model_dump(mode="json")
    fingerprint = compute_fingerprint(["sweep", manifest.files, severities, n, seed, sampling])
    directory = store.get_output_directory("report", f"sweep-{fingerprint[:8]}", out)
    paths = [directory / name for name in ("sweep.json", "sweep.png", "samples.png")]
    json_path, plot_path, samples_path = paths
    with lock_output_directory(directory, "report", fingerprint) as header:
        if header.complete:
            verify_files(directory, read_manifest(directory, ReportManifest))
        else:
            scores, examples = score_severities(checkpoint, severities, n, seed)
            proportions = (
                round_to_grades(scores, len(recipe.classes))[..., None] == recipe.classes.grades
            ).mean(1)
            report: SweepReport = {
                "n": n,
                "seed": seed,
                "sampling": sampling,
                "severities": severities,
                "classes": list(recipe.classes),
                "margins": manifest.margins,
                "proportions": proportions.round(4).tolist(),
                "mean_scores": scores.mean(1).round(3).tolist(),
            }
            write_json(json_path, report)
            write_sweep_plot(plot_path, report)
            stride = divisions // 2 if divisions % 2 == 0 else divisions
            write_sweep_samples(samples_path, severities[::stride], examples[::stride])
            finalize_output(directory, header, paths, ReportManifest())
    return {"path": str(directory), **cast(SweepReport, read_json(json_path))}
