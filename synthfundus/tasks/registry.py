"""Finds the `ComponentSpec` of each component among the modules of `tasks.components`."""

import importlib
import pkgutil
from functools import cache

from ..config.recipe import Recipe
from ..networks.backbones import BackboneConfig
from . import components
from .context import TrainingContext
from .spec import ComponentSpec, TrainingSetup


@cache
def load_specs() -> dict[str, ComponentSpec]:
    """Import every component module and return the specs by component name."""
    modules = pkgutil.iter_modules(components.__path__, f"{components.__name__}.")
    return {
        spec.name: spec for module in modules for spec in importlib.import_module(module.name).SPECS
    }


def list_specs(recipe: Recipe) -> list[ComponentSpec]:
    """Return the specs of the components that `recipe` trains, in training order."""
    return [load_specs()[name] for name in recipe.component_names]


def list_backbones(recipe: Recipe) -> set[BackboneConfig]:
    """Return the timm backbones that training `recipe` builds."""
    return {backbone for spec in list_specs(recipe) for backbone in spec.list_backbones(recipe)}


def build_setup(context: TrainingContext, name: str, deadline: float) -> TrainingSetup:
    """Build the network and task of component `name`; `deadline` is a `time.monotonic()` value."""
    return load_specs()[name].build_setup(context, deadline)
