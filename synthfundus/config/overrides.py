"""Parsing and merging of recipe overrides such as `--set sampling.steps=20`."""

from collections.abc import Iterable, Mapping
from typing import Any

import yaml

from ..runtime.errors import UserError

# Dotted recipe key -> value.
Overrides = Mapping[str, Any]


def parse_overrides(assignments: Iterable[str], option: str = "--set") -> dict[str, Any]:
    """Parse `KEY=VALUE` strings, reading each value as YAML. Errors name `option`.

    Raises:
        UserError: An assignment has no `=`, or its value is not valid YAML.
    """
    overrides = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise UserError(f"{option} {assignment} gives no value; write it as KEY=VALUE.")
        overrides[key.strip()] = parse_yaml(value, f"{option} {assignment}")
    return overrides


def parse_yaml(text: str | bytes, source: str) -> Any:
    """Parse YAML safely, or raise a `UserError` that names `source`."""
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        raise UserError(
            f"{source} is not valid YAML; check its brackets and indentation."
        ) from None


def merge_recursively(base: Any, override: Any) -> Any:
    """Merge nested mappings. A mapping with a different `kind` replaces the base's entirely."""
    if not (isinstance(base, dict) and isinstance(override, dict)):
        return override
    if override.get("kind") not in (None, base.get("kind")):
        return override
    return base | {key: merge_recursively(base.get(key), value) for key, value in override.items()}


def apply_overrides(content: dict[str, Any], overrides: Overrides) -> dict[str, Any]:
    """Return `content` with each override merged in at its dotted key."""
    for key, value in overrides.items():
        for name in reversed(key.split(".")):
            value = {name: value}
        content = merge_recursively(content, value)
    return content
