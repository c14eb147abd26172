"""Turns a wrong call of a public function into an error that says what to do, going by its signature."""

import functools
import inspect
import numbers
import os
import sys
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rowmill.errors import JobError, choices, closest

_LENIENT: dict[Any, Any] = {int: numbers.Integral, float: numbers.Real, Sequence: Iterable}
_NOUNS: dict[Any, str] = {
    str: "text",
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    os.PathLike: "a path",
    Sequence: "a list",
    Mapping: "a dict",
}
_CALLED_CLASSES = ("History", "KeyMap", "MapReduce", "Pusher", "Reference")
_public: dict[str, Callable[..., Any]] = {}


class ArgumentError(JobError, TypeError):
    """A function was called with an unknown or missing argument, or with one of the wrong type."""


def explained(public: Any) -> Any:
    """A public function, wrapped, or a class with its public methods wrapped in place."""
    if inspect.isfunction(public):
        wrapped = _explained(public, public.__name__)
        wrapped.__module__ = __package__  # Where pickle will find this very object.
        return wrapped
    for name, member in list(vars(public).items()) if public.__name__ in _CALLED_CLASSES else ():
        shown = public.__name__ if name == "__init__" else f"{public.__name__}.{name}"
        if name.startswith("_") and name != "__init__":
            continue
        if isinstance(member, classmethod):
            setattr(public, name, classmethod(_explained(member.__func__, shown)))
        elif inspect.isfunction(member):
            setattr(public, name, _explained(member, shown))
    return public


def alternatives(annotation: Any) -> list[Any]:
    """The members of a union, or the one type, each without its parameters."""
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    return [typing.get_origin(part) or part for part in (typing.get_args(annotation) if is_union else [annotation])]


def _explained(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    _public[name] = function

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        # Any value would pass for a switch, and header=0 would mean the opposite of what it means in pandas.
        for switch in _switches(function) & kwargs.keys():
            if not isinstance(kwargs[switch], bool | np.bool_ | None):
                raise ArgumentError(f"In {name}, {switch}= is True or False, not {type(kwargs[switch]).__name__}.")
        try:
            return function(*args, **kwargs)
        except (TypeError, AttributeError) as error:
            mistake = None if isinstance(error, JobError) else _mistake(function, name, args, kwargs)
            if mistake is None:
                raise
            raise ArgumentError(mistake) from None

    return call


@functools.cache
def _switches(function: Callable[..., Any]) -> set[str]:
    parameters = inspect.signature(function).parameters
    return {name for name, one in parameters.items() if one.annotation in (bool, bool | None)}


def _keywords(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    named = [one.name for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
    return [name for name in named if name not in ("self", "cls")]


def _mistake(function: Callable[..., Any], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """No value is repeated, since any may be an address with a password."""
    signature, known = inspect.signature(function), _keywords(function)
    owner = name.partition(".")[0]
    if "self" in signature.parameters and not (args and owner in (one.__name__ for one in type(args[0]).__mro__)):
        return f"{name} is a method. Make a {owner} first: {owner}(...).{function.__name__}(...)."
    takes_any = any(one.kind is one.VAR_KEYWORD for one in signature.parameters.values())
    for keyword in () if takes_any else kwargs:
        if keyword not in known:
            return f"{name} has no option {keyword!r}. {_advice(keyword, signature, known)}"
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        return f"In {name}: {error}. It takes {', '.join(known) or 'no arguments'}."
    for keyword in known:
        kinds = alternatives(signature.parameters[keyword].annotation)
        if keyword in given and not any(_is(given[keyword], kind) for kind in kinds):
            wanted = " or ".join(_NOUNS.get(kind, f"a {kind.__name__}") for kind in kinds if kind is not type(None))
            return f"In {name}, {keyword}= is {wanted}, not {type(given[keyword]).__name__}."
    return None


def _advice(keyword: str, signature: inspect.Signature, known: list[str]) -> str:
    if keyword in signature.parameters:
        return "Give those values first, without a name."
    inspect.getmembers(sys.modules[__package__])  # Loads every public name.
    others = sorted(name for name, function in _public.items() if keyword in _keywords(function))
    if others and len(keyword) > 2 and not closest(keyword, known, cutoff=0.8):
        return f"It is an option of {' and '.join(others)}."
    return choices(keyword, known) if known else "It takes none by name."


def _is(value: Any, kind: Any) -> bool:
    if kind is Any or not isinstance(kind, type) or kind is inspect.Parameter.empty:
        return True
    return isinstance(value, _LENIENT.get(kind, kind))
