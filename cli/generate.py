"""The `generate` command line."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import synthfundus
from synthfundus.runtime.extractor_names import INCEPTION

from .common import print_estimate, run_command
from .options import (
    DeviceOption,
    DryRunOption,
    ExtractorOption,
    GuidanceOption,
    JsonOption,
    MaxFidOption,
    ModelOption,
    NoFilterOption,
    OutOption,
    RealOption,
    SeedOption,
    WorkspaceOption,
)
from .set_summary import exit_if_gate_failed, print_set_summary

if TYPE_CHECKING:
    from synthfundus.commands.generate import GenerateResult
    from synthfundus.generation.dry_run import DryRunEstimate


def generate(
    stage: Annotated[
        str | None,
        typer.Option(
            help="A grade, a class name such as severe, or a fraction. Default: balanced."
        ),
    ] = None,
    n: Annotated[int | None, typer.Option(help="Number of accepted images. Default: 1000.")] = None,
    top_up: Annotated[
        Path | None,
        typer.Option(metavar="DATA", help="Size a balanced set for mixing with DATA."),
    ] = None,
    counts: Annotated[
        str | None,
        typer.Option(metavar="STAGE=N,...", help="Images of each stage, as in 3=2000,4=5000."),
    ] = None,
    eye: Annotated[
        Literal["left", "right"] | None,
        typer.Option(help="Only this eye, with a laterality column. Default: either."),
    ] = None,
    pairs: Annotated[
        bool, typer.Option("--pairs", help="Write each image's vessel mask too.")
    ] = False,
    masks: Annotated[
        str | None,
        typer.Option(
            metavar="KIND,...", help="Masks to write: vessels (as --pairs), lesions or both."
        ),
    ] = None,
    from_masks: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Render an image for each vessel mask in DIR, or each lesion mask with "
            "--masks lesions. The set cannot be published.",
        ),
    ] = None,
    size: Annotated[
        int | None, typer.Option(help="Resolution in pixels. Default: the model's.")
    ] = None,
    model: ModelOption = None,
    seed: SeedOption = 0,
    no_filter: NoFilterOption = False,
    slow: Annotated[
        bool, typer.Option("--slow", help="Sample from the guided teacher, not the student.")
    ] = False,
    steps: Annotated[
        int | None, typer.Option(help="Solver steps; implies --slow. Default: the model's.")
    ] = None,
    guidance: GuidanceOption = None,
    batch_size: Annotated[
        int | None, typer.Option(help="Candidates per batch. Default: the model's.")
    ] = None,
    max_fid: MaxFidOption = None,
    real: RealOption = None,
    extractor: ExtractorOption = INCEPTION,
    dry_run: DryRunOption = False,
    out: OutOption = None,
    workspace: WorkspaceOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Generate and filter a set of graded images, or of pairs. Run it again to resume."""
    result = run_command(
        lambda: synthfundus.generate(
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
            dry_run=dry_run,
            out=out,
            workspace=workspace,
            device=device,
        ),
        _print_result,
        as_json,
    )
    if "path" in result:
        exit_if_gate_failed(result)


def _print_result(result: "GenerateResult | DryRunEstimate") -> None:
    if "dry_run" in result:
        typer.echo(
            f"The filters accepted {result['accepted_share']:.0%} of the sampled candidates."
        )
        print_estimate(result)
        return
    print_set_summary(result)
    if result["images_per_second"]:
        typer.echo(f"{result['images_per_second']} accepted images per second.")
    if len(result["counts"]) > 1:
        typer.echo("Mix it with real images as its README.md shows; do not just append it.")
    typer.echo(result["path"])
