"""The recipes in the package, in a module without torch so that `--help` can list them."""

from importlib import resources
from importlib.resources.abc import Traversable


def list_bundled_recipes() -> dict[str, Traversable]:
    """Return the bundled recipe files by recipe name, in alphabetical order."""
    files = resources.files("synthfundus_recipes").iterdir()
    recipes = {x.name.removesuffix(".yaml"): x for x in files if x.name.endswith(".yaml")}
    return dict(sorted(recipes.items()))
