"""Loading of bundled and user-supplied recipe files."""

from pathlib import Path

from ..config.overrides import merge_recursively, parse_yaml
from ..config.recipe import Recipe, parse_recipe
from ..runtime.bundled_recipes import list_bundled_recipes
from ..runtime.errors import UserError
from ..runtime.paths import PathLike
from .atomic_io import JsonObject
from .migrations import migrate_recipe

RECIPE_FILENAME = "recipe.yaml"


def load_recipe(source: PathLike, shrink: bool = False) -> Recipe:
    """Load a recipe, merged onto the bundled recipe that its `extends` key names.

    Args:
        source: The name of a bundled recipe, or the path of a YAML file.
        shrink: Whether to apply its `shrunk` section, which makes it small enough for a test.

    Raises:
        UserError: The recipe does not exist or is invalid.
    """
    content = _read_recipe_file(str(source))
    if shrink:
        content = _apply_shrunk_section(content, source)
    content.pop("shrunk", None)
    return parse_recipe(content)


def _read_recipe_file(source: str, *, bundled_only: bool = False) -> JsonObject:
    bundled_recipes = list_bundled_recipes()
    file = bundled_recipes.get(source) or (None if bundled_only else Path(source).expanduser())
    if file is None or not file.is_file():
        choices = ", ".join(bundled_recipes) + ("" if bundled_only else " or a YAML file")
        raise UserError(f"There is no recipe {source!r}; choose from {choices}.")
    content = parse_yaml(file.read_bytes(), source)
    if not isinstance(content, dict):
        raise UserError(f"{source} is not a YAML mapping; start it with `extends: cpu`.")
    content = migrate_recipe(content)
    if (base_name := content.pop("extends", None)) is not None:
        content = merge_recursively(_read_recipe_file(str(base_name), bundled_only=True), content)
    return _apply_shrunk_section(content, source) if content.pop("shrink", False) else content


def _apply_shrunk_section(content: JsonObject, source: PathLike) -> JsonObject:
    if not isinstance(content.get("shrunk"), dict):
        raise UserError(f"{source} has no `shrunk` section; add one, or do not shrink it.")
    return merge_recursively(content, content["shrunk"])
