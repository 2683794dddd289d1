"""Conversion of pydantic validation errors to one-line messages that name a recipe key."""

import difflib
from collections.abc import Collection, Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from ..runtime.errors import UserError
from .components import KIND_TAG


def make_validation_error(
    failure: ValidationError, schema: type[BaseModel], option_keys: Collection[str] = ()
) -> UserError:
    """Describe the first error in `failure`. Unknown keys come first, as they cause the others.

    Args:
        failure: The error from validating `schema`.
        schema: The model whose keys are suggested for an unknown one.
        option_keys: The keys that were set by a command option named after their last segment.
    """
    error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
    key = ".".join(name for name in map(str, error["loc"]) if not name.startswith(KIND_TAG))
    if error["type"] == "extra_forbidden":
        known_keys = set(_iter_keys(schema))
        if key in known_keys:
            return UserError(f"The recipe's {key} is for another kind of network; remove it.")
        (closest_key,) = difflib.get_close_matches(key, known_keys, 1, 0)
        return UserError(f"Recipes have no key {key!r}; did you mean {closest_key!r}?")
    if error["type"] == "missing":
        return make_missing_key_error(key)
    if key in option_keys:
        option, value = "--" + key.rpartition(".")[2].replace("_", "-"), error["input"]
        requirement = error["msg"].replace("Input should", "must", 1)
        typed_value = f"{value:g}" if isinstance(value, float) else repr(value)
        return UserError(f"{option} {requirement}, got {typed_value}.")
    requirement = error["msg"].replace("Input", "it", 1)
    return UserError(f"The recipe's {key} cannot be {error['input']!r}; {requirement}.")


def make_missing_key_error(key: str) -> UserError:
    """Return the error for a recipe that lacks the required `key`."""
    return UserError(f"The recipe lacks {key!r}; add it, or add `extends: cpu`.")


def _iter_keys(annotation: Any) -> Iterator[str]:
    for member in get_args(annotation):
        yield from _iter_keys(member)
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield name
            yield from (f"{name}.{key}" for key in _iter_keys(field.annotation))
