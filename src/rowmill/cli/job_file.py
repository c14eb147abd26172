"""A job as a TOML file. Its keys are the names of the public functions and of their arguments."""

import inspect
import tomllib
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

import rowmill
from rowmill import Pusher
from rowmill.cli.job_calls import Calls, made, refuse_unknown, signature
from rowmill.errors import JobError, closest
from rowmill.protocols import Output, Source, Step

_SET = "set"
_TOML_ADVICE = {
    "Invalid value": ' Text takes quotes, as in input = "a.csv", and true and false are in lower case.',
    "Cannot overwrite": " A key comes twice in one table. Start another [[step]] for the second.",
    "Invalid initial character": " A table in braces must fit on one line.",
}


@dataclass(frozen=True)
class Loaded:
    pusher: Pusher
    inputs: list[Source]
    push_options: dict[str, Any]


def _methods(owner: type) -> dict[str, Callable[..., Any]]:
    return {name: one for name, one in inspect.getmembers(owner, inspect.isfunction) if not name.startswith("_")}


def _step_function(name: str) -> Callable[..., Any] | None:
    """The public function or key map method, if it makes a step and needs no Python function. Only it is imported."""
    found = getattr(rowmill, name) if name in dir(rowmill) else _methods(rowmill.KeyMap).get(name)
    if not inspect.isfunction(found) or (shape := signature(found)).return_annotation not in (Step, Output):
        return None
    return None if any(typing.get_origin(one.annotation) is Callable for one in shape.parameters.values()) else found


def step_functions() -> dict[str, Callable[..., Any]]:
    names = [*_methods(rowmill.KeyMap), *dir(rowmill)]
    return {name: function for name in names if (function := _step_function(name))}


def conditions() -> dict[str, Any]:
    """The methods of Pusher that take a test and then steps, each with the annotation of its test."""
    shapes = {name: list(inspect.signature(method).parameters.values()) for name, method in _methods(Pusher).items()}
    return {name: shape[1].annotation for name, shape in shapes.items() if [one.name for one in shape[2:]] == ["steps"]}


def _push_options() -> dict[str, Any]:
    parameters = signature(Pusher.push).parameters.values()
    options = {one.name: one.annotation for one in parameters if one.kind is one.KEYWORD_ONLY}
    del options["until"]  # It takes a Python object, as `cluster` may.
    return options | {"cluster": str}


def _job_keys() -> list[str]:
    return ["input", "step", "key_map", "parallel", *signature(Pusher).parameters, *_push_options()]


def parse(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_bytes().decode("utf-8-sig"))
    except OSError as error:
        raise JobError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise JobError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        advice = next((advice for start, advice in _TOML_ADVICE.items() if str(error).startswith(start)), "")
        raise JobError(f"{path} is not valid TOML: {error}.{advice}") from None


def load(job: Mapping[str, Any], name: str, output_settings: Mapping[str, str] | None = None) -> Loaded:
    """Checks every key and type, and only then builds the job."""
    for key in job:
        if key not in _job_keys() and (step := closest(key, [*conditions(), _SET, *step_functions()], cutoff=1)):
            raise JobError(f"{name}: unknown key {key!r}. A step goes under the line [[step]], as {step} = ...")
    refuse_unknown(job, _job_keys(), name)
    calls = Calls(output_settings or {})
    for key, table in calls.value(job.get("key_map", {}), Mapping[str, Mapping[str, Any]], f"{name}, key_map").items():
        calls.key_maps[key] = calls.call(rowmill.KeyMap, table, f"{name}, key_map.{key}")
    start = calls.call(Pusher, {key: job[key] for key in signature(Pusher).parameters if key in job}, name)
    options = {
        key: calls.value(job[key], kind, f"{name}, {key}") for key, kind in _push_options().items() if key in job
    }
    inputs = [calls.source(given, f"{name}, input") for given in as_list(job.get("input", []))]
    if not inputs:
        raise JobError(f'{name} has no input. Add input = "FILE" above the first table, or name files after it.')
    if not job.get("step") or not isinstance(job["step"], list):
        raise JobError(f"{name} has no steps. Start each with the line [[step]].")
    tables = calls.value(job["step"], Sequence[Mapping[str, Any]], f"{name}, step")
    rules = [_rule(calls, table, f"{name}, [[step]] {number}") for number, table in enumerate(tables, 1)]

    pusher: Pusher = start.result
    for method, arguments in rules:
        pusher = getattr(pusher, method)(*made(arguments))
    return Loaded(pusher.parallel(job["parallel"]) if "parallel" in job else pusher, made(inputs), options)


def as_list(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]


def _rule(calls: Calls, table: Mapping[str, Any], where: str) -> tuple[str, list[Any]]:
    """The name of Pusher's method for a [[step]] table, and its arguments."""
    tests = conditions()
    others = [key for key in table if key not in (*tests, _SET)]
    functions = {key: function for key in others if (function := _step_function(key))}
    for key in others:
        if key not in functions:
            _refuse_misplaced(key, functions, where)
            refuse_unknown([key], [*tests, _SET, *step_functions()], where)
    methods = [key for key in table if key in tests]
    if len(methods) > 1:
        raise JobError(f"{where}: it has both {methods[0]} and {methods[1]}, and takes one condition.")
    if methods and methods[0] != next(iter(table)):
        raise JobError(f"{where}: {methods[0]} is for all steps of its table. Put it first, or under a new [[step]].")
    arguments = [calls.value(table[key], tests[key], f"{where}, {key}") for key in methods]
    if list(table) == ["only_if"]:
        raise JobError(
            f"{where}: only_if guards the steps of its table. To drop the rows that meet it, add stop = true."
        )
    for key, given in table.items():
        if key == _SET:
            expressions = calls.value(given, Mapping[str, pl.Expr], f"{where}, {key}")
            arguments += [expression.alias(column) for column, expression in expressions.items()]
        elif key in functions:
            is_repeated = isinstance(given, list) and given and all(isinstance(item, dict) for item in given)
            arguments += [
                calls.call(functions[key], one, f"{where}, {key}") for one in (given if is_repeated else [given])
            ]
    return methods[0] if methods else "always", arguments


def _refuse_misplaced(key: str, steps: Mapping[str, Callable[..., Any]], where: str) -> None:
    for step, function in steps.items():
        if key in signature(function).parameters:
            raise JobError(f"{where}: {key!r} is an option of {step}. Put it inside: {step} = {{ {key} = ..., ... }}.")
    if key in _job_keys():
        raise JobError(f"{where}: {key!r} is an option of the job. Put it above the first table.")
