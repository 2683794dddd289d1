"""Regenerate the end of docs/reference.md from the CLI, the Python API and the recipe schema.

Run `python scripts/update_reference.py`. A test fails while the page is out of date.
"""

import inspect
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer.main
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from synthfundus_cli.app import app

import synthfundus
from synthfundus.commands.benchmark import BENCHMARKS
from synthfundus.config.recipe import Recipe
from synthfundus.storage.recipe_files import load_recipe

REFERENCE_PATH = Path(__file__).parents[1] / "docs/reference.md"
MARKER = "<!-- scripts/update_reference.py generates the rest of this page. Do not edit it. -->"

_TYPE_NAMES = {int: "integer", float: "number", bool: "boolean", str: "string", NoneType: "null"}
_BOUND_SYMBOLS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


def render_page(current_page: str) -> str:
    """Return `current_page` with everything after `MARKER` regenerated."""
    blocks = [
        current_page.partition(MARKER)[0].rstrip(),
        MARKER,
        "## Commands",
        *_iter_command_blocks(typer.main.get_command(app), "synthfundus"),
        "## Python API",
        *_iter_api_blocks(),
        "## Recipe keys",
        *_iter_recipe_blocks(),
    ]
    return "\n\n".join(blocks) + "\n"


def _render_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _iter_command_blocks(command: Any, path: str) -> Iterator[str]:
    arguments = [x for x in command.params if x.param_type_name == "argument"]
    yield f"### `{' '.join([path, *(x.name.upper() for x in arguments)])}`"
    yield command.help
    if command.params:
        rows = map(_describe_parameter, command.params)
        yield _render_table(["Option", "Default", "Description"], rows)
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _iter_command_blocks(subcommand, f"{path} {name}")


def _describe_parameter(parameter: Any) -> list[str]:
    description, _, default = (parameter.help or "").partition("Default: ")
    if parameter.param_type_name == "argument":
        name = parameter.name.upper() + "..." * (parameter.nargs == -1)
    else:
        name = " / ".join([*parameter.opts, *parameter.secondary_opts])
        name += f" {parameter.metavar}" if parameter.metavar else ""
    if parameter.required:
        default = "required"
    elif parameter.default is not None and parameter.default is not False:
        default = f"`{parameter.default}`"
    return [f"`{name}`", default.removesuffix("."), description]


def _iter_api_blocks() -> Iterator[str]:
    for name in (name for name in dir(synthfundus) if not name.startswith("_")):
        member = getattr(synthfundus, name)
        yield f"### `synthfundus.{name}`"
        if not inspect.isclass(member):
            yield _render_callable(name, member)
        elif issubclass(member, Exception):
            yield inspect.getdoc(member) or ""
        else:
            yield _render_callable(name, member)
            for method_name in vars(member):
                method = getattr(member, method_name)
                is_public = method_name == "__call__" or not method_name.startswith("_")
                if is_public and inspect.isroutine(method):
                    yield _render_callable(f"{name}.{method_name}", method)
        if name == "benchmark":
            for benchmark_name, function in BENCHMARKS.items():
                yield _render_callable(name, function, f'"{benchmark_name}"')


def _render_callable(name: str, function: Callable[..., object], *first_arguments: str) -> str:
    """Render a signature with its defaults, followed by the docstring."""
    signature = inspect.signature(function)
    # Without annotations, whose text differs between Python versions.
    parameters = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
    text = str(inspect.Signature([x for x in parameters if x.name != "self"]))
    arguments = ", ".join([*first_arguments, *filter(None, [text[1:-1]])])
    declaration = "\n    ".join(re.findall(r"\S.{0,90}(?:,(?= )|$)", f"{name}({arguments})"))
    docstring = inspect.getdoc(function) or ""
    # Google-style sections become lists.
    docstring = re.sub(r"\n {8,}", " ", docstring)
    docstring = re.sub(r"(?m)^ {4}(\*{0,2}\w+): ", r"- `\1`: ", docstring)
    docstring = re.sub(r"(?m)^(Args|Attributes|Returns|Yields|Raises):$", r"**\1**\n", docstring)
    return f"```python\n{declaration}\n```\n\n{re.sub(r'(?m)^ {4}', '', docstring)}"


def _iter_recipe_blocks() -> Iterator[str]:
    yield (
        "**Default** applies if the recipe omits the key. The last column is the value in the "
        "`cpu` recipe; it is blank in tables that describe several sections."
    )
    paths_by_schema: dict[type[BaseModel], list[str]] = defaultdict(list)
    for schema, path in _iter_sections(Recipe, ""):
        paths_by_schema[schema].append(path)
    cpu_recipe = load_recipe("cpu")
    for schema, paths in paths_by_schema.items():
        kind = get_args(field.annotation) if (field := schema.model_fields.get("kind")) else ()
        shares_name = len(paths) > 3 and len({path.rpartition(".")[2] for path in paths}) == 1
        titles = [f"COMPONENT.{paths[0].rpartition('.')[2]}"] if shares_name else paths
        title = ", ".join(f"`{title}`" for title in titles) if paths[0] else "Top level"
        yield f"### {title}" + (f" with `kind: {kind[0]}`" if len(kind) == 1 else "")
        section: Any = cpu_recipe
        for name in filter(None, paths[0].split(".")):
            section = section and dict(section)[name]
        values = dict(section) if len(paths) == 1 and isinstance(section, schema) else {}
        rows = (_describe_field(name, x, values) for name, x in schema.model_fields.items())
        yield _render_table(["Key", "Type", "Default", "Description", "`cpu`"], rows)


def _iter_sections(annotation: Any, path: str) -> Iterator[tuple[type[BaseModel], str]]:
    """Yield each config class within `annotation` and its dotted key, depth first."""
    for member in get_args(annotation):
        yield from _iter_sections(member, path)
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        yield annotation, path
        for name, field in annotation.model_fields.items():
            yield from _iter_sections(field.annotation, f"{path}.{name}".lstrip("."))


def _describe_field(name: str, field: FieldInfo, cpu_values: dict[str, Any]) -> list[str]:
    if not field.description:
        raise ValueError(f"The recipe key {name!r} has no docstring below its field.")
    default = "required" if field.is_required() else _format_value(field.default)
    cpu_value = _format_value(cpu_values[name]) if name in cpu_values else ""
    type_name = _describe_type(field.annotation, field.metadata)
    return [f"`{name}`", type_name, default, field.description, cpu_value]


def _format_value(value: object) -> str:
    return "see its section" if isinstance(value, BaseModel) else f"`{json.dumps(value)}`"


def _describe_type(annotation: Any, constraints: Sequence[object] = ()) -> str:
    origin, members = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _describe_type(members[0], [*constraints, *members[1:]])
    if origin in (Union, UnionType):
        return " or ".join(dict.fromkeys(_describe_type(x, constraints) for x in members))
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in members)
    if origin is not None or issubclass(annotation, tuple):
        return "mapping" if origin is dict else "list"
    bounds = [
        f"{symbol} {getattr(constraint, name):g}"
        for constraint in constraints
        for name, symbol in _BOUND_SYMBOLS.items()
        if hasattr(constraint, name) and annotation is not NoneType
    ]
    return f"{_TYPE_NAMES.get(annotation, 'section')} {' and '.join(bounds)}".strip()


if __name__ == "__main__":
    page = render_page(REFERENCE_PATH.read_text(encoding="utf-8"))
    REFERENCE_PATH.write_text(page, encoding="utf-8")
