"""The `synthfundus` command."""

from typing import Annotated

import typer

import synthfundus

from .benchmark import benchmark
from .counterfactual import counterfactual
from .evaluate import evaluate
from .examples import build_epilog
from .export import export
from .filter import filter
from .generate import generate
from .inventory import info, list_outputs
from .prepare import prepare
from .publish import publish
from .sweep import sweep
from .train import train

app = typer.Typer(
    help="Train diffusion generators on fundus photographs, and publish graded synthetic sets.",
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=build_epilog(""),
    # Plain help starts faster, and plain tracebacks omit local variables, such as tokens.
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
_COMMANDS = prepare, train, generate, filter, evaluate, counterfactual, sweep, export, publish
for command in _COMMANDS:
    app.command(epilog=build_epilog(command.__name__))(command)
app.command("list", epilog=build_epilog("list"))(list_outputs)
app.command(epilog=build_epilog("info"))(info)
app.add_typer(benchmark, name="benchmark")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"synthfundus {synthfundus.__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass
