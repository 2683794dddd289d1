"""The `filter` command line."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import synthfundus
from synthfundus.runtime.extractor_names import INCEPTION

from .common import run_command
from .options import (
    DeviceOption,
    ExtractorOption,
    ImagesArgument,
    JsonOption,
    LabelsOption,
    MaxFidOption,
    OutOption,
    WorkspaceOption,
)
from .set_summary import exit_if_gate_failed, print_set_summary

if TYPE_CHECKING:
    from synthfundus.commands.filter import FilterResult


def filter(
    set: ImagesArgument = None,
    model: Annotated[
        str | None,
        typer.Option(help="Whose filters to use. Default: the set's own model, else the latest."),
    ] = None,
    real: Annotated[
        Path | None,
        typer.Option(metavar="DATA", help="Also search these photographs for copies."),
    ] = None,
    labels: LabelsOption = None,
    limits: Annotated[
        list[str] | None,
        typer.Option("--limit", metavar="FILTER=SCORE", help="Replace a filter's threshold."),
    ] = None,
    no_balance: Annotated[
        bool, typer.Option("--no-balance", help="Keep every image that passes.")
    ] = False,
    max_fid: MaxFidOption = None,
    extractor: ExtractorOption = INCEPTION,
    out: OutOption = None,
    workspace: WorkspaceOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score existing images, and write those that pass as a new, balanced set."""

    def call_filter() -> "FilterResult":
        from synthfundus.config.overrides import parse_overrides

        return synthfundus.filter(
            set,
            model=model,
            real=real,
            labels=labels,
            limits=parse_overrides(limits or (), "--limit"),
            no_balance=no_balance,
            max_fid=max_fid,
            extractor=extractor,
            out=out,
            workspace=workspace,
            device=device,
        )

    exit_if_gate_failed(run_command(call_filter, _print_result, as_json))


def _print_result(result: "FilterResult") -> None:
    print_set_summary(result)
    for reason, count in result["skipped"].items():
        typer.echo(f"Skipped {count:,} files: {reason.replace('_', ' ')}.")
    typer.echo(result["path"])
