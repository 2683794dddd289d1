from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import synthfundus

from .common import print_table, run_command
from .options import (
    DeviceOption,
    GuidanceOption,
    JsonOption,
    ModelOption,
    OutOption,
    SeedOption,
    WorkspaceOption,
)

if TYPE_CHECKING:
    from synthfundus.commands.counterfactual import CounterfactualResult


def counterfactual(
    image: Annotated[Path, typer.Argument(help="One fundus photograph.")],
    model: ModelOption = None,
    stage: Annotated[
        str | None, typer.Option(help="The photograph's grade. Default: the grader's prediction.")
    ] = None,
    guidance: GuidanceOption = None,
    start: Annotated[
        float | None,
        typer.Option(help="Noise level at which editing starts, 0 to 1. Default: the model's."),
    ] = None,
    seed: SeedOption = 0,
    out: OutOption = None,
    workspace: WorkspaceOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Edit one real photograph to every grade, and write difference maps."""
    run_command(
        lambda: synthfundus.counterfactual(
            image,
            model=model,
            stage=stage,
            guidance=guidance,
            start=start,
            seed=seed,
            out=out,
            workspace=workspace,
            device=device,
        ),
        _print_result,
        as_json,
    )


def _print_result(result: "CounterfactualResult") -> None:
    scores = [f"{score:.1f}" for score in (result["source_score"], *result["scores"])]
    print_table(
        ["Target grade", "source", *map(str, range(len(scores) - 1))], [["Grader score", *scores]]
    )
    if missed_grades := ", ".join(map(str, result["missed_grades"])):
        typer.echo(f"Missed grades, marked on the sheet: {missed_grades}.")
    typer.echo(f"Source stage: {result['stage']:g}.")
    typer.echo("These images show a real person's eye. Keep them as private as the photograph.")
    typer.echo(result["path"])
