"""Run-time checking of the arguments of public functions against their annotations."""

import functools
import inspect
import os
import reprlib
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeAliasType, Union, get_args, get_origin

import numpy as np

from .errors import UserError

_TYPE_NAMES: dict[object, str] = {
    NoneType: "None",
    bool: "a bool",
    int: "an integer",
    float: "a number",
    str: "a string",
    os.PathLike: "a path (or a result that has one)",
    Mapping: "a dictionary",
}


class _TypeMismatchError(Exception):
    pass


def check_arguments[**Parameters, Result](
    function: Callable[Parameters, Result], name: str | None = None
) -> Callable[Parameters, Result]:
    """Wrap `function` so that an argument of the wrong type raises `UserError`.

    The wrapper converts another command's result to its `path`, a single item to a list of one,
    and NumPy values to Python values.

    Args:
        function: A function with annotations.
        name: Its name in error messages, by default its own.
    """
    signature, name = inspect.signature(function), name or function.__name__

    def convert_argument(parameter: inspect.Parameter, value: object) -> object:
        try:
            return _convert(value, parameter.annotation)
        except _TypeMismatchError:
            members = _list_union_members(parameter.annotation)
            expected = " or ".join(dict.fromkeys(map(_describe_type, members)))
            raise UserError(
                f"{name}(): {parameter.name} must be {expected}, got {reprlib.repr(value)}."
            ) from None

    @functools.wraps(function)
    def call_checked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            parameter_names = ", ".join(signature.parameters)
            raise UserError(f"{name}(): {error}; its parameters are {parameter_names}.") from None
        for parameter_name, value in bound.arguments.items():
            parameter = signature.parameters[parameter_name]
            if parameter.kind is parameter.VAR_POSITIONAL:
                value = tuple(convert_argument(parameter, item) for item in value)
            elif parameter.kind is not parameter.VAR_KEYWORD:
                value = convert_argument(parameter, value)
            bound.arguments[parameter_name] = value
        return function(*bound.args, **bound.kwargs)

    return call_checked


def _list_union_members(annotation: Any) -> list[Any]:
    if isinstance(annotation, TypeAliasType):
        return _list_union_members(annotation.__value__)
    if get_origin(annotation) in (Union, UnionType):
        return [member for x in get_args(annotation) for member in _list_union_members(x)]
    if get_origin(annotation) is Literal:  # The function itself reports an unknown choice.
        return [type(choice) for choice in get_args(annotation)]
    return [annotation]


def _describe_type(annotation: Any) -> str:
    origin = get_origin(annotation) or annotation
    if origin is Sequence:
        items = map(_describe_type, _list_union_members(get_args(annotation)[0]))
        return f"a list (each item {' or '.join(items)})"
    return _TYPE_NAMES.get(origin) or f"a {origin.__name__}"


def _convert(value: object, annotation: Any) -> object:
    """Return `value` as an instance of `annotation`, or raise `_TypeMismatchError`."""
    if isinstance(value, np.generic):
        value = value.item()
    members = _list_union_members(annotation)
    sequence_types = [member for member in members if get_origin(member) is Sequence]
    if any(_is_instance(value, member) for member in members if member not in sequence_types):
        return value
    if isinstance(value, Mapping) and "path" in value and _accepts_path(members):
        return _convert(value["path"], annotation)
    is_collection = isinstance(value, list | tuple | range | Set | np.ndarray)
    for sequence_type in sequence_types:
        with suppress(_TypeMismatchError):
            items: Any = value if is_collection else [value]
            return [_convert(item, get_args(sequence_type)[0]) for item in items]
    raise _TypeMismatchError


def _accepts_path(members: Sequence[Any]) -> bool:
    return any(_is_instance(Path(), member) for member in members)


def _is_instance(value: object, annotation: Any) -> bool:
    origin = get_origin(annotation) or annotation
    if origin in (Any, inspect.Parameter.empty):  # The second is that of `self`.
        return True
    if origin in (int, float):
        return isinstance(value, int | origin) and not isinstance(value, bool)
    return isinstance(value, origin)
