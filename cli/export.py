from typing import TYPE_CHECKING, Annotated

import typer

import synthfundus

from .common import print_counts_by_grade, run_command
from .options import JsonOption, OutOption, WorkspaceOption

if TYPE_CHECKING:
    from synthfundus.commands.export import ExportResult


def export(
    source: Annotated[
        str | None, typer.Argument(help="A set, or prepared data. Default: the latest set.")
    ] = None,
    format: Annotated[str, typer.Option(help="imagefolder or webdataset.")] = "imagefolder",
    out: OutOption = None,
    workspace: WorkspaceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write PNG files in a directory per grade, with a CSV table, or WebDataset shards."""
    run_command(
        lambda: synthfundus.export(source, format=format, out=out, workspace=workspace),
        _print_result,
        as_json,
    )


def _print_result(result: "ExportResult") -> None:
    print_counts_by_grade({"real photographs" if result["real"] else "images": result["counts"]})
    typer.echo(result["path"])
