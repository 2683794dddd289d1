"""The `benchmark` command group."""

import typer

from .benchmark_conditioning import conditioning
from .benchmark_grading import grading
from .benchmark_hardware import hardware
from .benchmark_segmentation import lesions, vessels
from .benchmark_speed import speed, training
from .examples import build_epilog

benchmark = typer.Typer(
    help="Run an experiment on your own data.",
    epilog=build_epilog("benchmark"),
    no_args_is_help=True,
    rich_markup_mode=None,
)

for command in (grading, speed, hardware, training, conditioning, vessels, lesions):
    benchmark.command(epilog=build_epilog(f"benchmark {command.__name__}"))(command)
