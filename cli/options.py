"""Options and arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from synthfundus.runtime.extractor_names import UNTRAINED

OutOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Output directory. Default: in the workspace.")
]
WorkspaceOption = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        help="Where outputs are kept. Default: $SYNTHFUNDUS_WORKSPACE, else ./synthfundus-work.",
    ),
]
DeviceOption = Annotated[
    str | None,
    typer.Option(help="auto, cpu, cuda or cuda:N. Default: auto, which prefers CUDA."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
DryRunOption = Annotated[
    bool,
    typer.Option("--dry-run", help="Only estimate time, memory and disk, from a short test run."),
]
ShrinkOption = Annotated[
    bool, typer.Option("--shrink", help="Scale the recipe down to run in seconds, as a test.")
]
LabelsOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A CSV, Excel or JSON Lines table of grades.")
]
ModelOption = Annotated[
    str | None,
    typer.Option(help="A directory, a name or a Hub id. Default: the latest, else starter."),
]
SeedOption = Annotated[int, typer.Option(help="Random seed.")]
GuidanceOption = Annotated[
    float | None, typer.Option(help="Guidance scale; 1 disables guidance. Default: the model's.")
]
ImagesArgument = Annotated[
    str | None,
    typer.Argument(help="A set, or a directory of images by grade. Default: the latest set."),
]
RealOption = Annotated[
    Path | None,
    typer.Option(metavar="DATA", help="Real photographs, prepared or not. Default: the model's."),
]
MaxFidOption = Annotated[
    float | None,
    typer.Option(help="Fail the set above this FID; inf for no gate. Default: the recipe's."),
]
ExtractorOption = Annotated[
    str,
    typer.Option(
        metavar="NAME", help=f"Feature extractor: a timm model, or {UNTRAINED} for no download."
    ),
]
SourcesArgument = Annotated[
    list[Path] | None,
    typer.Argument(help="Prepared data, directories or Hub dataset ids. Default: the latest data."),
]
RecipeOption = Annotated[
    str | None,
    typer.Option(help="A bundled name or a YAML file. Default: gpu with CUDA, else cpu."),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a recipe key. Repeatable."),
]
NoFilterOption = Annotated[
    bool, typer.Option("--no-filter", help="Skip the quality filters, but not the copy check.")
]
