"""Argument handling and discoverability of the `synthfundus` namespace."""

import inspect
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

import synthfundus
from synthfundus import UserError
from synthfundus.commands.benchmark import BENCHMARKS

STORED_MODEL = Path(__file__).with_name("stored") / "2/model"
COMMAND_NAMES = sorted(
    path.stem for path in (Path(synthfundus.__file__).with_name("commands")).glob("[!_]*.py")
)


def test_dir_lists_the_api_and_no_internals():
    names = dir(synthfundus)
    assert {*COMMAND_NAMES, *synthfundus.__all__, "__version__"} == {*names}
    assert synthfundus.__version__ == version("synthfundus")
    assert inspect.signature(synthfundus.generate).parameters["n"].annotation == int | None


def test_one_commands_result_is_accepted_by_the_next():
    model = synthfundus.info(STORED_MODEL)
    images = synthfundus.generate(model=model, n=np.int64(2), no_filter=True)
    assert synthfundus.export(images)["count"] == 2


@pytest.mark.parametrize(
    ("name", "arguments"),
    [(name, ()) for name in COMMAND_NAMES if name != "benchmark"]
    + [("benchmark", (name,)) for name in BENCHMARKS],
)
def test_every_parameter_rejects_a_wrong_type_by_name(name, arguments, workspace):
    command = getattr(synthfundus, name)
    parameters = inspect.signature(BENCHMARKS[arguments[0]] if arguments else command).parameters
    required = {
        x.name: "valid"
        for x in parameters.values()
        if x.default is x.empty and x.kind is x.POSITIONAL_OR_KEYWORD
    }
    for parameter in parameters.values():
        with pytest.raises(UserError, match=f"{parameter.name} must be .*, got <object"):
            if parameter.kind is parameter.VAR_POSITIONAL:
                command(*arguments, object())
            else:
                command(*arguments, **required | {parameter.name: object()})
    assert not workspace.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": "5"}, "n must be an integer or None, got '5'"),
        ({"n": 2.5}, "n must be an integer"),
        ({"n": True}, "n must be an integer"),
        ({"pairs": "no"}, "pairs must be a bool"),
        ({"model": {"dry_run": True}}, "model must be .*a result that has one"),
        ({"count": 5}, "'count'; its parameters are .*stage"),
    ],
)
def test_plausible_mistakes_are_named(options, message):
    with pytest.raises(UserError, match=message):
        synthfundus.generate(**options)
