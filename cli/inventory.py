"""The `list` and `info` commands."""

from typing import TYPE_CHECKING, Annotated

import typer

import synthfundus

from .common import print_counts_by_grade, print_table, run_command
from .options import JsonOption, WorkspaceOption

if TYPE_CHECKING:
    from synthfundus.commands.info import InfoResult
    from synthfundus.storage.inventory import Inventory


def list_outputs(workspace: WorkspaceOption = None, as_json: JsonOption = False) -> None:
    """List the workspace's prepared data, models and sets, and mark the latest of each."""
    run_command(lambda: synthfundus.list(workspace=workspace), _print_inventory, as_json)


def info(
    name: Annotated[str, typer.Argument(help="A name in the workspace, a directory, or starter.")],
    workspace: WorkspaceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the lineage and metrics of prepared data, a model or a set."""
    run_command(lambda: synthfundus.info(name, workspace=workspace), _print_info, as_json)


def _print_inventory(inventory: "Inventory") -> None:
    entries = inventory["outputs"]
    if not entries:
        typer.echo(f"{inventory['workspace']} holds no data, model or set yet.")
        return
    name_width = max(len(entry["name"]) for entry in entries)
    for entry in entries:
        typer.echo(
            f"{'*' if entry['latest'] else ' '} {entry['kind']:5}  {entry['name']:{name_width}}  "
            f"{entry['modified']}  {entry['description']}"
        )
    typer.echo(f"* marks the latest of each kind in {inventory['workspace']}")


def _print_info(result: "InfoResult") -> None:
    manifest = result["manifest"]
    typer.echo(f"{result['kind'].capitalize()}: {result['description']}")
    for line in result["lineage"]:
        typer.echo(f"  {line}")
    if result["kind"] == "model":
        for name, record in manifest["components"].items():
            metrics = record["validation_metrics"].items()
            values = "".join(f", {key} {x:.4g}" for key, x in metrics if x is not None)
            typer.echo(f"{name}: {record['steps']:,} steps{values}")
    elif result["kind"] == "data":
        print_counts_by_grade(manifest["counts"])
    else:
        rejections = {f"failed {name}": x for name, x in manifest["rejections"].items()}
        print_counts_by_grade({"kept": manifest["counts"], **rejections})
        if gate := manifest["fid_gate"]:
            typer.echo(
                f"FID gate of {gate['max_fid']:g}: {'passed' if gate['passed'] else 'failed'}"
            )
        for evaluation in result["results"]["evaluate"].values():
            typer.echo(f"Evaluation: {evaluation['verdict']}")
            rows = [[title, *map(_format_metric, x)] for title, x in evaluation["figures"].items()]
            print_table(["", "Set", "Real"], rows)
        for benchmark in result["results"]["grading"].values():
            for name, test in benchmark["tests"].items():
                gain = _format_metric(test["value"])
                typer.echo(f"Grading benchmark on {name}: QWK gain {gain}, {test['verdict']}")
    typer.echo(result["path"])


def _format_metric(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"
