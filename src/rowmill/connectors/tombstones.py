"""The tombstones of a topic, as deletes for `changes` or for a keyed output, in order among the rows."""

import json
from collections.abc import Sequence

import numpy as np
import polars as pl

from rowmill.columns import MESSAGE_KEY, ROW, Columns, match_name
from rowmill.dtypes import convert_values, make_nulls
from rowmill.errors import InputError
from rowmill.protocols import DELETE, Kind, Operator, Outlet, Output, Reader, Run

# The column that holds a message's key just as it came.
_KEY_METADATA_COLUMN = "_key"


class Tombstones:
    def __init__(self, key: pl.Schema, check: MessageKeyCheck | None) -> None:
        self._key = key
        self._check = check
        self._waiting = pl.DataFrame(schema={**key, ROW: pl.Int64})

    def add(self, tombstones: pl.DataFrame) -> pl.Series:
        """Return a cause for each whose message key does not give the key columns, and null for the others."""
        if self._check and (cause := self._check.find_cause()):
            return pl.repeat(cause, tombstones.height, eager=True)
        columns, is_bad = _parse_keys(tombstones["key"], self._key)
        good = pl.DataFrame([*columns, tombstones[ROW]]).filter(~is_bad)
        self._waiting = pl.concat([self._waiting, good])
        expected_columns = ", ".join(f"{name!r} ({dtype})" for name, dtype in self._key.items())
        message = pl.lit(f"the message is a tombstone, and its key does not give {expected_columns}")
        return pl.select(pl.when(is_bad).then(message)).to_series()

    def before(self, row: int | None) -> pl.DataFrame:
        """The key columns and ROW of those that come before this ROW, or of all."""
        return self._waiting if row is None else self._waiting[: self._waiting[ROW].search_sorted(row)]

    def drop(self, count: int) -> None:
        self._waiting = self._waiting[count:]


class MessageKeyCheck:
    """Compares the message keys of sampled rows with their key columns. A stream's checkpoint keeps the result.

    With `is_strict`, a match must have been seen, and a message key must have no field besides the key columns.
    """

    def __init__(self, key: pl.Schema, owner: str, run: Run, *, is_strict: bool) -> None:
        self._key = key
        self._is_strict = is_strict
        self._description = f"the key of {owner} ({_format_names(key)})"
        # By topic: whether all samples matched. A topic is absent until it has had a sample.
        self._matches = run.carried(f"message keys are {_format_names(key)} (strict: {is_strict})")
        self._searched_topics: set[str] = set()
        self._reader: Reader | None = None
        run.watch_key_samples(self._compare_samples)

    def find_cause(self) -> str | None:
        """Return why the tombstones of the current block must not delete, or None if they may."""
        if (reader := self._reader) is None:
            return None
        if self._is_strict and reader.name not in self._matches and reader.name not in self._searched_topics:
            self._searched_topics.add(reader.name)
            self._compare_samples(reader, reader.read_key_samples())
        is_match = self._matches.get(reader.name)
        if is_match is False:
            return f"the message is a tombstone, but the topic's message keys are not {self._description}"
        if is_match is None and self._is_strict:
            return f"the message is a tombstone, but no message with a value shows that its key is {self._description}"
        return None

    def _compare_samples(self, reader: Reader, samples: pl.DataFrame) -> None:
        self._reader = reader
        if self._matches.get(reader.name) is False or (row_keys := _select_key(samples, self._key)) is None:
            return
        # A row without a key says nothing about the message keys.
        has_key = pl.Series(np.any([column.is_not_null().to_numpy() for column in row_keys], axis=0))
        if has_key.any():
            message_keys, differs = _parse_keys(samples[MESSAGE_KEY], self._key, is_strict=self._is_strict)
            for message_key, row_key in zip(message_keys, row_keys, strict=True):
                differs |= message_key.ne_missing(row_key)
            self._matches[reader.name] = not (differs & has_key).any()


def _select_key(samples: pl.DataFrame, key: pl.Schema) -> list[pl.Series] | None:
    """Return the key columns with the names and types of `key`, or None if `samples` lacks one."""
    columns = []
    for name, dtype in key.items():
        if (sample_name := match_name(name, samples.columns)) is None:
            return None
        columns.append(convert_values(samples[sample_name], dtype)[0].alias(name))
    return columns


def _format_names(key: pl.Schema) -> str:
    return ", ".join(map(repr, key))


def _parse_keys(keys: pl.Series, key: pl.Schema, *, is_strict: bool = False) -> tuple[list[pl.Series], pl.Series]:
    """Return the key columns in the message keys `keys`, and which message keys do not give them."""
    if key.dtypes() == [pl.Binary]:
        return [keys.alias(key.names()[0])], keys.is_null()
    names = key.names()
    parts = [None if each is None else _split_key(each, names, is_strict) for each in keys]
    columns = []
    is_bad = pl.Series([each is None for each in parts])
    for index, (name, dtype) in enumerate(key.items()):
        values, cause = convert_values(pl.Series(name, [each and each[index] for each in parts], pl.String), dtype)
        columns.append(values)
        is_bad = is_bad if cause is None else is_bad | cause.is_not_null()
    return columns, is_bad


def _split_key(key: bytes, names: list[str], is_strict: bool) -> list[str | None] | None:
    """A message's key is a JSON object with the key columns or, if there is just one, its value."""
    try:
        text = key.decode()
    except UnicodeDecodeError:
        return None
    if names == [_KEY_METADATA_COLUMN]:
        return [text]
    try:
        value = json.loads(text, parse_int=str, parse_float=str) if text.startswith(("{", '"')) else text
    except ValueError, RecursionError:
        value = text
    if not isinstance(value, dict):
        return [value] if len(names) == 1 else None
    fields = [match_name(name, value) for name in names]
    if None in fields or (is_strict and len(value) > len(names)):
        return None
    return [part if isinstance(part := value[name], str | None) else json.dumps(part) for name in fields]


def open_tombstone_deletes(output: Output, columns: Columns, run: Run) -> Sequence[Operator]:
    """Return the operator that deletes the keys of tombstones from a keyed output, unless a step handles them."""
    has_changes_step = any(placed.step.takes_updates(True) is not None for placed in run.steps)
    if not run.reads_topic or has_changes_step or not columns.schema:
        return ()
    deleting_output = output.for_deletes()
    key = pl.Schema({name: columns.schema[name] for name in columns.find_all(deleting_output.columns)})
    is_reordered = any(placed.step.needs_end for placed in run.steps[: run.position])
    if not is_reordered:
        return [_DeleteTombstoneKeys(deleting_output, key, columns, run)]

    def report_ignored(tombstones: pl.DataFrame) -> pl.Series:
        run.notice(f"Tombstones delete nothing from {output.name}, since it follows a step that needs all rows.")
        return make_nulls(pl.String, tombstones.height)

    run.watch_tombstones(report_ignored)
    return ()


class _DeleteTombstoneKeys(Operator):
    kind = Kind.ORDERED

    def __init__(self, output: Output, key: pl.Schema, columns: Columns, run: Run) -> None:
        self._output = output
        self._key = key
        self._run = run
        self._description = f"the key of {output.name} ({_format_names(key)})"
        self._altered_cause = f"the message is a tombstone, but a step alters {self._description}"
        self._is_computed = any(name in columns.computed_by for name in key)
        self._tombstones = Tombstones(key, MessageKeyCheck(key, output.name, run, is_strict=True))
        # A Python function may overwrite the key, which only its results show.
        self._is_passed_to_function = not self._is_computed and any(name in columns.set_by for name in key)
        # Has "keeps_key" once a sampled row has come through the functions.
        self._functions = run.learned("functions keep the key") if self._is_passed_to_function else {}
        # The keys, as they were read, of the sampled rows that have not arrived yet.
        self._sampled_keys = pl.DataFrame(schema={**key, ROW: pl.Int64})
        if self._is_passed_to_function:
            run.watch_key_samples(self._add_samples)
        run.declare(output, pl.Schema({**key, DELETE: pl.Boolean()}))
        run.watch_tombstones(self._add_tombstones)

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        if not isinstance(last_row := rows[ROW].max(), int):
            return rows
        if self._is_passed_to_function:
            self._compare_function_results(rows, last_row)
        if not self._is_passed_to_function or self._functions.get("keeps_key"):
            outlet.emit(self._output, self._take_deletes(last_row))
        elif "keeps_key" in self._functions and (deletes := self._take_deletes(None)).height:
            rejected = pl.concat([rows.clear(), deletes[:, [*self._key, ROW]]], how="diagonal")
            outlet.reject(rejected, pl.repeat(self._altered_cause, rejected.height, eager=True))
        return rows

    def stage(self) -> None:
        deletes = self._take_deletes(None)
        if deletes.height and self._is_passed_to_function and not self._functions.get("keeps_key"):
            raise InputError(
                f"{self._run.locate(deletes[ROW][0])}: the message is a tombstone, but no row has shown yet that the "
                f"job's functions keep {self._description}. Run the job again once the topic has a new row."
            )
        self._sampled_keys = self._sampled_keys.clear()
        self._run.write(self._output, deletes)

    def _add_tombstones(self, tombstones: pl.DataFrame) -> pl.Series:
        if self._is_computed or self._functions.get("keeps_key") is False:
            return pl.repeat(self._altered_cause, tombstones.height, eager=True)
        return self._tombstones.add(tombstones)

    def _add_samples(self, reader: Reader, samples: pl.DataFrame) -> None:
        if (columns := _select_key(samples, self._key)) is not None:
            self._sampled_keys = pl.concat([self._sampled_keys, pl.DataFrame([*columns, samples[ROW]])])

    def _compare_function_results(self, rows: pl.DataFrame, last_row: int) -> None:
        results = rows[:, [*self._key, ROW]].join(self._sampled_keys, on=ROW, how="semi")
        if results.height and self._functions.get("keeps_key") is not False:
            altered = results.join(self._sampled_keys, on=results.columns, how="anti", nulls_equal=True)
            self._functions["keeps_key"] = altered.is_empty()
        self._sampled_keys = self._sampled_keys.filter(pl.col(ROW) >= last_row)

    def _take_deletes(self, before_row: int | None) -> pl.DataFrame:
        tombstones = self._tombstones.before(before_row)
        self._tombstones.drop(tombstones.height)
        return tombstones.with_columns(pl.lit(True).alias(DELETE))
