"""Train diffusion generators on fundus photographs, and publish graded synthetic sets."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from .runtime.errors import UserError

if TYPE_CHECKING:
    from .commands.benchmark import benchmark
    from .commands.counterfactual import counterfactual
    from .commands.evaluate import evaluate
    from .commands.export import export
    from .commands.filter import filter as filter
    from .commands.generate import generate
    from .commands.info import info
    from .commands.list import list as list
    from .commands.prepare import prepare
    from .commands.publish import publish
    from .commands.sweep import sweep
    from .commands.train import train
    from .datasets.mixing import create_mixed_sampler
    from .pipelines.dataset import SyntheticFundusDataset
    from .pipelines.fundus import FundusPipeline
    from .pipelines.output import FundusPipelineOutput

    __version__: str

# Without `filter` and `list`, so that `import *` does not shadow the built-ins.
__all__ = [
    "FundusPipeline",
    "FundusPipelineOutput",
    "SyntheticFundusDataset",
    "UserError",
    "benchmark",
    "counterfactual",
    "create_mixed_sampler",
    "evaluate",
    "export",
    "generate",
    "info",
    "prepare",
    "publish",
    "sweep",
    "train",
]

# The module that defines each public name.
_MODULES = {name: f".commands.{name}" for name in {*__all__, "filter", "list"} - {"UserError"}} | {
    "create_mixed_sampler": ".datasets.mixing",
    "FundusPipeline": ".pipelines.fundus",
    "FundusPipelineOutput": ".pipelines.output",
    "SyntheticFundusDataset": ".pipelines.dataset",
}


@cache
def _load_attribute(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = vars(import_module(_MODULES[name], __name__))[name]
    if not _MODULES[name].startswith(".commands."):
        return value
    from .runtime.arguments import check_arguments

    return check_arguments(value)


def __dir__() -> Sequence[str]:
    return [*_MODULES, "UserError", "__version__"]


# Attributes load on first use, so that `--help` does not import torch. Type checkers must not see
# the hook, or they would accept any attribute name.
if not TYPE_CHECKING:
    __getattr__ = _load_attribute
