"""Turns a job file's values into calls of the public functions, going by their signatures and annotations alone."""

import inspect
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import polars as pl

from rowmill.arguments import alternatives
from rowmill.connectors.api import read, service_of, side_by_side, write
from rowmill.errors import JobError, choices, first_line
from rowmill.protocols import Output

# By the type's name, so that a job loads no feature that it does not use.
_NOUNS = {
    "str": "text",
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "date": "a date",
    "Expr": "SQL text",
    "KeyMap": "the name of a key map",
    "Reference": "a table of options or an index's folder",
    "Output": "a table of write's options",
    "Sequence": "a list",
    "list": "a list",
    "Mapping": "a table",
    "dict": "a table",
}
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class _Mismatch(Exception):
    """A value is not of the type that was tried."""


@dataclass
class Call:
    """A call that has been checked. It is made only once the whole file has been, since it may read data."""

    function: Callable[..., Any]
    arguments: inspect.BoundArguments
    where: str

    @cached_property
    def result(self) -> Any:
        args, kwargs = made(self.arguments.args), made(self.arguments.kwargs)
        try:
            return self.function(*args, **kwargs)
        except JobError as error:
            raise JobError(f"{self.where}: {error}") from error


def made(value: Any) -> Any:
    if isinstance(value, Call):
        return value.result
    if isinstance(value, dict):
        return {name: made(item) for name, item in value.items()}
    return [made(item) for item in value] if isinstance(value, list | tuple) else value


@cache
def signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function, eval_str=True)


def refuse_unknown(keys: Iterable[str], known: Iterable[str], where: str) -> None:
    names = list(known)
    for key in keys:
        if key not in names:
            raise JobError(f"{where}: unknown key {key!r}. {choices(key, names)}")


class Calls:
    def __init__(self, output_settings: Mapping[str, str]) -> None:
        self.key_maps: dict[str, Call] = {}
        self._output_settings = output_settings

    def call(self, function: Callable[..., Any], given: Any, where: str) -> Call:
        """A table gives the arguments by name, `true` gives none, and any other value is the first or, for a function
        that takes any number, a list of them."""
        shape = signature(function)
        # A key map's methods take the map by this name.
        parameters = {"key_map" if name == "self" else name: one for name, one in shape.parameters.items()}
        named = {name: one for name, one in parameters.items() if one.kind is not one.VAR_KEYWORD}
        table = given if isinstance(given, dict) else {} if given is True else _by_name(named, given, where)
        if inspect.unwrap(function) is write and service_of(table.get("path")):
            own = self.value(table.get("settings", {}), Mapping[str, Any], f"{where}, settings")
            table = table | {"settings": {**own, **self._output_settings}}
        rest = next((one for one in parameters.values() if one.kind is one.VAR_KEYWORD), None)
        if rest is None:
            refuse_unknown(table, named, where)
        arguments = shape.bind_partial()
        for name, one in named.items():
            if name in table:
                arguments.arguments[one.name] = self._argument(one, table[name], f"{where}, {name}")
            elif one.default is one.empty and one.kind not in _VARIADIC:
                raise JobError(f"{where}: the key {name!r} is missing.")
        if rest is not None:
            others = {name: value for name, value in table.items() if name not in named}
            arguments.arguments[rest.name] = self.value(others, Mapping[str, rest.annotation], where)  # type: ignore[name-defined]
        return Call(function, arguments, where)

    def value(self, given: Any, annotation: Any, where: str) -> Any:
        try:
            return self._convert(given, annotation, where)
        except _Mismatch:
            # The value is not shown, since it may be an address with a password.
            found = _NOUNS.get(_name(type(given)), "a date or time")
            raise JobError(f"{where}: expected {_describe(annotation)}, found {found}.") from None

    def source(self, given: Any, where: str) -> Call:
        """A path, a table of read's options, `{key_map = NAME}` or `{side_by_side = [...]}`."""
        if isinstance(given, dict) and list(given) == ["key_map"]:
            return typing.cast(Call, self.value(given["key_map"], "KeyMap", where))
        if isinstance(given, dict) and list(given) == ["side_by_side"]:
            return self.call(side_by_side, given["side_by_side"], where)
        return self.call(read, given if isinstance(given, dict) else {"path": given}, where)

    def _argument(self, parameter: inspect.Parameter, given: Any, where: str) -> Any:
        if parameter.kind is parameter.VAR_POSITIONAL:
            one = parameter.replace(kind=parameter.POSITIONAL_ONLY)
            return tuple(self._argument(one, item, where) for item in (given if isinstance(given, list) else [given]))
        if parameter.name == "settings" and isinstance(given, dict):
            return _dotted(given)
        # The public functions annotate an input, and nothing else, as Any.
        if parameter.annotation is Any:
            is_nested = isinstance(given, dict) and parameter.name != "path"
            return self.source(given, where) if is_nested else self.value(given, str, where)
        return self.value(given, "KeyMap" if parameter.name == "self" else parameter.annotation, where)

    def _convert(self, given: Any, annotation: Any, where: str) -> Any:
        origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
        if origin in (types.UnionType, typing.Union):
            for part in parts:
                try:
                    return self._convert(given, part, where)
                except _Mismatch:
                    continue
        elif annotation is Any or type(given) is annotation or (annotation is float and type(given) is int):
            return given
        elif origin is Sequence and isinstance(given, list | tuple):
            return [self.value(item, parts[0], f"{where}, item {place}") for place, item in enumerate(given, 1)]
        elif origin is Mapping and isinstance(given, dict):
            return {name: self.value(item, parts[1], f"{where}, {name}") for name, item in given.items()}
        elif annotation is pl.Expr and isinstance(given, str):
            return _expression(given, where)
        elif _name(annotation) == "KeyMap" and isinstance(given, str):
            if given not in self.key_maps:
                raise JobError(f"{where}: there is no [key_map.{given}] table. {choices(given, self.key_maps)}")
            return self.key_maps[given]
        elif _name(annotation) == "Reference" and isinstance(given, str | dict):
            if isinstance(given, str) and Path(given).is_file():
                raise JobError(
                    f"{where}: text names an index's folder. For a file, write {{ data = FILE, on = [...] }}."
                )
            return self.call(annotation.open if isinstance(given, str) else annotation.build, given, where)
        elif annotation is Output and (isinstance(given, dict) or service_of(given)):
            return self.call(write, given, where)
        raise _Mismatch


def _by_name(parameters: Mapping[str, inspect.Parameter], given: Any, where: str) -> dict[str, Any]:
    names = list(parameters)
    if not names or given is False:
        raise JobError(f"{where}: give {'its options or ' if names else ''}true, or leave it out.")
    many = next((place for place, one in enumerate(parameters.values()) if one.kind is one.VAR_POSITIONAL), None)
    if many is None or not isinstance(given, list):
        return {names[0]: given}
    return {**dict(zip(names[:many], given, strict=False)), names[many]: given[many:]}


def _dotted(table: Mapping[str, Any], start: str = "") -> dict[str, Any]:
    """TOML reads the unquoted key `security.protocol` as a table in a table."""
    flat: dict[str, Any] = {}
    for name, value in table.items():
        flat |= _dotted(value, f"{start}{name}.") if isinstance(value, dict) else {start + name: value}
    return flat


def _expression(sql: str, where: str) -> pl.Expr:
    try:
        pl.sql_expr(sql)
        return pl.sql_expr(f"({sql}\n)")  # Without brackets, the last word of `unit price` would pass for an alias.
    except pl.exceptions.PolarsError as error:
        raise JobError(f"{where}: cannot read the SQL {sql!r}: {first_line(error)}") from None


def _describe(annotation: Any) -> str:
    names = map(_name, alternatives(annotation))
    return " or ".join(dict.fromkeys(_NOUNS[name] for name in names if name in _NOUNS)) or "a Python object"


def _name(kind: Any) -> str:
    return kind if isinstance(kind, str) else getattr(kind, "__name__", "")
