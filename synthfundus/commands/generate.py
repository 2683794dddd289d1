"""The `generate` command."""

from collections.abc import Mapping, Sequence
from typing import Any, final

from ..generation.dry_run import DryRunEstimate
from ..generation.finalization import SetSummary, summarize_set
from ..generation.job import GenerationJob, GenerationOptions
from ..ingest.dataset_import import DataSource
from ..model.generator import Eye
from ..runtime import distributed
from ..runtime.device import translate_out_of_memory
from ..runtime.device_choice import apply_device_argument
from ..runtime.extractor_names import INCEPTION
from ..runtime.paths import PathLike
from ..storage.workspace import Workspace


@final
class GenerateResult(SetSummary):
    """A generated set. `images_per_second` is None if an earlier run had completed it."""

    images_per_second: float | None


@apply_device_argument
@distributed.join_process_group()
@translate_out_of_memory("free some, or use a smaller --size")
def generate(
    *,
    stage: str | float | None = None,
    n: int | None = None,
    top_up: DataSource | None = None,
    counts: str | Mapping[Any, int] | None = None,
    eye: Eye | None = None,
    pairs: bool = False,
    masks: str | Sequence[str] | None = None,
    from_masks: PathLike | None = None,
    size: int | None = None,
    model: PathLike | None = None,
    seed: int = 0,
    no_filter: bool = False,
    slow: bool = False,
    steps: int | None = None,
    guidance: float | None = None,
    batch_size: int | None = None,
    max_fid: float | None = None,
    real: DataSource | None = None,
    extractor: str = INCEPTION,
    dry_run: bool = False,
    device: str | None = None,
    out: PathLike | None = None,
    workspace: PathLike | None = None,
) -> GenerateResult | DryRunEstimate:
    """Generate a filtered set of graded images, as Parquet shards. Call it again to resume.

    Args:
        stage: One severity for all images: a grade, a fraction, or a class name.
            By default the grades are balanced.
        n: The number of accepted images. By default 1,000, or the recipe's count of pairs.
        top_up: Real data. Generate a quarter of its largest training grade for every grade, to mix
            in with `create_mixed_sampler`.
        counts: The number of images of each stage, as `{3: 2000, 4: 5000}` or "3=2000,4=5000".
        eye: Generate only "left" or only "right" eyes, and add a `laterality` column.
        pairs: Also write each image's vessel mask.
        masks: The masks to write: "vessels" (as `pairs`), "lesions" or "vessels,lesions". The
            `lesion_mask` column has 0 for no lesion, 1 for red and 2 for bright lesions.
        from_masks: A directory of vessel masks or, with `masks="lesions"`, of lesion masks. Render
            an unfiltered image for each, in name order. `publish` refuses the set.
        size: The resolution in pixels. By default the model's.
        model: A directory, a name in the workspace, a Hub id or "starter". By default the latest.
        seed: Determines every image, together with its row and severity.
        no_filter: Skip the quality filters. The copy check still runs.
        slow: Sample from the guided teacher instead of the distilled student.
        steps: The teacher's solver steps. Implies `slow`.
        guidance: The classifier-free guidance scale, where 1 is none. Implies `slow`.
        batch_size: Candidates per batch. By default the model's.
        max_fid: Fail the set if its FID is higher. `inf` disables the recipe's limit.
        real: The real data of the FID gate. By default the model's training data.
        extractor: The feature extractor of the FID gate.
        dry_run: Only estimate the time, memory and disk space.
        device: "auto", "cpu", "cuda" or "cuda:N". By default CUDA if there is a GPU.
        out: The output directory. By default a new one in the workspace.
        workspace: The workspace directory.

    Returns:
        The set's `path`, `counts`, `rejections` and `fid_gate` result, or for a dry run the
        estimated `minutes`, `memory_bytes` and `disk_bytes`.

    Raises:
        UserError: If an option is invalid, or the filters reject nearly every candidate.
    """
    options = GenerationOptions(
        stage=stage,
        n=n,
        top_up=top_up,
        counts=counts,
        eye=eye,
        pairs=pairs,
        masks=masks,
        from_masks=from_masks,
        size=size,
        model=model,
        seed=seed,
        no_filter=no_filter,
        slow=slow,
        steps=steps,
        guidance=guidance,
        batch_size=batch_size,
        max_fid=max_fid,
        real=real,
        extractor=extractor,
        out=out,
    )
    job = GenerationJob.resolve(options, Workspace(workspace))
    if dry_run:
        return job.estimate()
    directory, manifest, images_per_second = job.run()
    distributed.run_on_main_process(lambda: job.workspace.set_latest("set", directory))
    return GenerateResult(**summarize_set(directory, manifest), images_per_second=images_per_second)
