"""`synthfundus train`."""

from typing import TYPE_CHECKING, Annotated

import typer

import synthfundus

from .common import print_estimate, print_table, run_command
from .options import (
    DeviceOption,
    DryRunOption,
    JsonOption,
    LabelsOption,
    OutOption,
    RecipeOption,
    SetOption,
    ShrinkOption,
    SourcesArgument,
    WorkspaceOption,
)

if TYPE_CHECKING:
    from synthfundus.tasks.results import AuditRow, TrainingEstimate, TrainingResult


def train(
    sources: SourcesArgument = None,
    recipe: RecipeOption = None,
    from_: Annotated[
        str | None,
        typer.Option("--from", metavar="MODEL", help="Fine-tune this model, such as starter."),
    ] = None,
    shrink: ShrinkOption = False,
    minutes: Annotated[
        float | None, typer.Option(help="The time budget. Default: the recipe's.")
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COMPONENT", help="Train only this network, such as denoiser. Default: all."
        ),
    ] = None,
    assignments: SetOption = None,
    labels: LabelsOption = None,
    dry_run: DryRunOption = False,
    out: OutOption = None,
    workspace: WorkspaceOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train a generator and its filters. Run the same command again to resume."""

    def call_train() -> "TrainingResult | TrainingEstimate":
        from synthfundus.config.overrides import parse_overrides

        return synthfundus.train(
            *sources or (),
            recipe=recipe,
            from_=from_,
            shrink=shrink,
            minutes=minutes,
            only=only or (),
            settings=parse_overrides(assignments or ()),
            labels=labels,
            dry_run=dry_run,
            out=out,
            workspace=workspace,
            device=device,
        )

    run_command(call_train, _print_result, as_json)


def _print_result(result: "TrainingResult | TrainingEstimate") -> None:
    if "dry_run" in result:
        print_table(
            ["Component", "Steps", "Seconds per step"],
            (
                [name, f"{estimate['steps']:,}", f"{estimate['seconds_per_step']:.3f}"]
                for name, estimate in result["parts"].items()
            ),
        )
        print_estimate(result)
        if minutes := result["required_minutes"]:
            typer.echo(f"That is too few steps to fine-tune; use --minutes {minutes} or more.")
        return
    if result["complete"]:
        _print_audit("images", result["audit"])
        if pairs := result["pairs"]:
            _print_audit("pairs", pairs["audit"])
        if margins := result["margins"]:
            typer.echo(f"Learned grade positions: {', '.join(map(str, margins))}.")
        typer.echo(f"Trained in {result['minutes']} minutes ({result['hardware']}).")
    else:
        typer.echo(f"Still to train: {', '.join(result['waiting'])}.")
    typer.echo(result["path"])


def _print_audit(subject: str, audit: "dict[str, AuditRow]") -> None:
    print_table(
        [f"Held-out {subject} rejected by", *audit["clean"]["rejected"]],
        (
            [corruption.replace("_", " "), *(f"{rate:.0%}" for rate in row["rejected"].values())]
            for corruption, row in audit.items()
        ),
    )
