"""Error handling and output formatting that all commands share."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

import typer

from synthfundus import UserError
from synthfundus.runtime import distributed

if TYPE_CHECKING:  # Importing them would load torch for `--help`.
    from synthfundus.generation.dry_run import DryRunEstimate
    from synthfundus.tasks.results import TrainingEstimate


def run_command[Result](
    call: Callable[[], Result], print_result: Callable[[Result], None], as_json: bool
) -> Result:
    """Run a command's Python function, and print its result on the main process.

    Raises:
        typer.Exit: With status 1 after a user or OS error, or 130 after Ctrl-C.
    """
    try:
        with redirect_stdout(sys.stderr):  # Output from libraries must not corrupt --json.
            result = call()
    except UserError as error:
        typer.echo(str(error), err=True)
        raise typer.Exit(1) from None
    except OSError as error:
        location = f" at {error.filename}" if error.filename else ""
        typer.echo(f"{error.strerror or error}{location}; fix that and run it again.", err=True)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        typer.echo("Interrupted; run the same command again to resume.", err=True)
        raise typer.Exit(130) from None
    if not distributed.is_main_process():
        raise typer.Exit
    if as_json:
        typer.echo(json.dumps(result, indent=2))
    else:
        print_result(result)
    return result


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table with the first column left-aligned and the others right-aligned."""
    from rich.console import Console
    from rich.table import Column, Table

    columns = [
        Column(name, justify="right" if index else "left") for index, name in enumerate(header)
    ]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    # A large width, because Rich would otherwise truncate numbers to fit the terminal.
    Console(markup=False, highlight=False, width=200).print(table)


def print_estimate(result: "DryRunEstimate | TrainingEstimate") -> None:
    """Print the time, memory and disk space that a dry run estimated."""
    from rich.filesize import decimal

    byte_counts = {
        "memory": result["memory_bytes"],
        "GPU memory": result["gpu_memory_bytes"],
        "disk": result["disk_bytes"],
    }
    sizes = [f"{decimal(count)} of {name}" for name, count in byte_counts.items() if count]
    typer.echo(f"Estimate: {result['minutes']:,.1f} minutes, {', '.join(sizes)}.")


def format_with_interval(value: float | None, interval: Sequence[float] | None, digits: int) -> str:
    """Format `value` ± half the width of its confidence interval, or "-" if either is missing."""
    if value is None or interval is None:
        return "-"
    return f"{value:.{digits}f} ± {(interval[1] - interval[0]) / 2:.{digits}f}"


def print_counts_by_grade(rows: Mapping[str, Sequence[int]]) -> None:
    """Print one row of per-grade counts for each title, or only totals for an ungraded set."""
    if all(len(counts) == 1 for counts in rows.values()):
        print_table(["", "All"], ([title, *counts] for title, counts in rows.items()))
        return
    header = ["Grade", *map(str, range(max(map(len, rows.values())))), "All"]
    print_table(header, ([title, *counts, sum(counts)] for title, counts in rows.items()))
