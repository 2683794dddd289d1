"""`benchmark hardware`."""

from typing import TYPE_CHECKING, Annotated

import typer

import synthfundus

from .common import print_table, run_command
from .options import (
    DeviceOption,
    JsonOption,
    OutOption,
    RecipeOption,
    SetOption,
    ShrinkOption,
    WorkspaceOption,
)

if TYPE_CHECKING:
    from synthfundus.benchmarks.speed.hardware import HardwareResult


def hardware(
    recipe: RecipeOption = None,
    shrink: ShrinkOption = False,
    assignments: SetOption = None,
    minutes: Annotated[float, typer.Option(help="The time limit.")] = 10,
    peak_tflops: Annotated[
        float | None,
        typer.Option(help="The device's peak, for MFU. Default: a measured matrix product."),
    ] = None,
    out: OutOption = None,
    workspace: WorkspaceOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure each component's throughput, memory and model FLOP utilization. Needs no data."""

    def call_benchmark() -> "HardwareResult":
        from synthfundus.config.overrides import parse_overrides

        return synthfundus.benchmark(
            "hardware",
            recipe=recipe,
            shrink=shrink,
            settings=parse_overrides(assignments or ()),
            minutes=minutes,
            peak_tflops=peak_tflops,
            out=out,
            workspace=workspace,
            device=device,
        )

    run_command(call_benchmark, _print_result, as_json)


def _print_result(result: "HardwareResult") -> None:
    memory_title = "GPU memory, GB" if result["gpu"] else "Peak memory so far, GB"
    print_table(
        ["Component", "Batch", "Examples per second", "GFLOP each", "MFU", memory_title],
        (
            [
                name + " (compiled)" * speed["compiled"],
                speed["batch_size"],
                f"{speed['examples_per_second']:,.1f}",
                f"{speed['gflop_per_example']:.3g}",
                f"{speed['mfu']:.1%}",
                f"{(speed['gpu_memory_bytes'] or speed['memory_bytes']) / 1e9:.1f}",
            ]
            for name, speed in result["components"].items()
        ),
    )
    origin = "a measured matrix product" if result["peak_is_measured"] else "--peak-tflops"
    typer.echo(
        f"{result['gpu'] or 'CPU'} ({result['hardware']}). MFU is relative to "
        f"{result['peak_tflops']:.3g} TFLOP/s, from {origin}."
    )
    if result["skipped"]:
        typer.echo(f"Not timed: {', '.join(result['skipped'])}. Raise --minutes to include them.")
    typer.echo(result["path"])
