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
    from synthfundus.commands.sweep import SweepResult


def sweep(
    model: ModelOption = None,
    n: Annotated[int, typer.Option(help="Images per severity.")] = 64,
    divisions: Annotated[int, typer.Option(help="Severity steps between adjacent grades.")] = 4,
    guidance: GuidanceOption = None,
    seed: SeedOption = 0,
    out: OutOption = None,
    workspace: WorkspaceOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Sample at fractional severities, and plot the grades that the grader predicts."""
    run_command(
        lambda: synthfundus.sweep(
            model=model,
            n=n,
            divisions=divisions,
            guidance=guidance,
            seed=seed,
            out=out,
            workspace=workspace,
            device=device,
        ),
        _print_result,
        as_json,
    )


def _print_result(result: "SweepResult") -> None:
    rows = zip(result["severities"], result["proportions"], result["mean_scores"], strict=True)
    print_table(
        [
            "Severity",
            "Predicted 0",
            *map(str, range(1, len(result["proportions"][0]))),
            "Mean score",
        ],
        (
            [f"{severity:.3g}", *(f"{fraction:.0%}" for fraction in fractions), f"{mean:.2f}"]
            for severity, fractions, mean in rows
        ),
    )
    typer.echo(result["path"])
