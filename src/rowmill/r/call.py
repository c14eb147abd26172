"""One batch to R and back."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Self

import numpy as np
import polars as pl

from rowmill.columns import HIDDEN, Columns, set_columns
from rowmill.engine.route import MAX_CELLS
from rowmill.errors import JobError, RError
from rowmill.protocols import Operator, Outlet, Resident, RowFailure, Run
from rowmill.r import text_types, to_r, wire
from rowmill.r.from_r import Shapes, text_of, unpack_column
from rowmill.r.levels import apply_declared_levels, trained_predictors, with_levels
from rowmill.r.replies import malformed
from rowmill.r.returned import merge, places_in, same_values
from rowmill.r.sessions import Sessions
from rowmill.r.spelling import Spelling
from rowmill.r.verification import Sampler, find_batch_dependence
from rowmill.runners.failures import SINGLE_ROW_COPIES

# A record is dear in R. Counting it as this many values keeps a call, which the time-out is for, to 5,000 of them.
_CELLS_A_RECORD = MAX_CELLS // 5000
# What holds for fewer rows may be chance, and gets no notice.
_ROWS_TO_BE_SURE = 32


# By name, with None for a vector result. The value None is a column that came back as it was given.
_Returned = dict[str | None, pl.Series | None]


class InputKind(StrEnum):
    """How a column's R type was chosen, which tells models.R whether a model can rely on it."""

    DECLARED_LEVELS = auto()
    ORDERED = auto()
    # A factor whose levels are the values in the batch.
    BATCH_LEVELS = auto()
    # Numbers without an entry in `types=`, which may be the labels of a factor.
    INFERRED_NUMBER = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Signature:
    """What a function is given and what it gives."""

    # The column for a vector result.
    name: str
    per_row: bool
    given: tuple[str, ...]
    # The R types that the user chose.
    types: Mapping[str, str]
    levels: Mapping[str, Sequence[str]]
    returns: Mapping[str, pl.DataType] | None
    # Whether the records after one that fails are still wanted.
    goes_on: bool


@dataclass(frozen=True)
class _Result:
    rows: int
    # As in _Returned, still packed.
    columns: dict[str | None, object]
    # In per-record form, if some records failed: R's message for each of those.
    errors: pl.Series | None
    # Whether its row names are those of the batch, in another order.
    shuffled: bool


class Call(Operator, Resident):
    settled = False

    def __init__(self, signature: Signature, columns: Columns, sessions: Sessions, run: Run, *, verify: bool) -> None:
        self._signature = signature
        self._sessions = sessions
        self._run = run
        self._sampler = Sampler(is_stream=run.is_stream) if verify else None
        self.passes_batches = not signature.per_row
        # True in a copy that makes calls for rowmill's own purposes, which give no notices.
        self._is_trial = False
        self._fails_on_single_rows = False
        self._is_on_workers = False
        # For each result column that has been logical or numeric, whether it was numeric.
        self._was_numeric: dict[str, bool] = {}
        guessed = run.learned("text in R")
        untyped, self._guessed = columns.untyped | columns.untyped_lists, guessed
        self._types = {name: guessed[name] for name in untyped & set(guessed)} | dict(signature.types)
        # The text columns whose types `preview` is to tell.
        self.unknown = [name for name in signature.given if name in untyped - {*self._types, *signature.levels}]
        self.sets = list(signature.returns or ())
        self._from_text, self._shapes = columns.untyped, Shapes()
        self._has_worked, self._failed_rows = False, 0
        for name, dtype in {**columns.schema, **(signature.returns or {})}.items():
            self._shapes.declare((name,), dtype)
        self._empty = columns.schema.to_frame()
        self._spelling = Spelling(signature.given, sessions.call("names_used", wire.group()))
        trained = trained_predictors(sessions.call("model_levels", wire.group()))
        self._trained = {self._spelling.in_job(name): known for name, known in trained.items()}
        self._pack(self._for_r(self._empty)[0])

    def preview(self, frames: Iterator[pl.DataFrame]) -> None:
        guesses = text_types.guess_types(self.unknown, frames, self._trained)
        self._guessed |= {name: guess.r_type for name, guess in guesses.items()}
        self._types |= {name: self._guessed[name] for name in guesses}
        if guesses:
            self._notice(f"{self._signature.name} gets these text columns in R: {text_types.describe(guesses)}.")
        for name, guess in guesses.items():
            if guess.doubt:
                self._notice(f"Column {name!r} reaches R as character: {guess.doubt}.")

    def likely_columns(self) -> dict[str, pl.DataType]:
        """Those of the function's result for no rows or, if it cannot cope with that, the column of a vector."""
        signature = self._signature
        if not signature.per_row:
            sent = self._for_r(self._empty)[0]
            try:
                columns = self._columns(self._unpack(self._copy_for_trial()._ask(sent)), self._empty, sent)
                return {column.name: pl.Null() if column.dtype.is_nested() else column.dtype for column in columns}
            except RowFailure, JobError:
                pass
        return {signature.name: pl.Null()}

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        if self._signature.per_row:
            outlet.reserve(rows.height * _CELLS_A_RECORD)
        sent, causes = self._for_r(rows)
        good = rows
        if causes is not None:
            good, sent = rows.filter(causes.is_null()), sent.filter(causes.is_null())
        if good.is_empty():
            scored, errors = good, None
        else:
            scored, errors = self._through_r(good, sent)
        # Only now, since a batch that fails is applied again.
        if causes is not None:
            outlet.reject(rows.filter(causes.is_not_null()), causes.drop_nulls())
        if errors is None:
            return scored
        outlet.reject(good.filter(errors.is_not_null()), "R error: " + errors.drop_nulls() + self._spelling.advice)
        return scored.filter(errors.is_null())

    def for_workers(self, cluster: object) -> object:
        self._is_on_workers = True
        return self

    def finish(self) -> None:
        """Verifies the rows that were sampled since the last verification. A stream has committed them already."""
        if self._sampler is None or self._run.is_stream:
            return
        self._verify_remaining()
        if self._is_on_workers and self._run.cluster:
            self._run.cluster.on_each(Call._verify_remaining, self)

    def _notice(self, message: str) -> None:
        if not self._is_trial:
            self._run.notice(message)

    def _copy_for_trial(self) -> Self:
        trial = copy.copy(self)
        trial._is_trial = True
        return trial

    def _verify_remaining(self) -> None:
        assert self._sampler is not None
        if (sample := self._sampler.take_unverified()) is not None:
            self._sessions.resume()
            self._verify(sample, None)

    def _verify_batch(self, rows: pl.DataFrame, sent: pl.DataFrame, result_columns: list[pl.Series]) -> None:
        if self._sampler is None:
            return
        given = rows[:, sent.columns]
        if selection := self._sampler.add(given, sent):
            sample, indices = selection
            self._verify(sample, set_columns(given, result_columns)[indices])

    def _verify(self, sample: pl.DataFrame, batch_results: pl.DataFrame | None) -> None:
        trial = self._copy_for_trial()

        def score(rows: pl.DataFrame) -> pl.DataFrame:
            sent = trial._for_r(rows)[0]
            return set_columns(rows, trial._columns(trial._score(sent)[0], rows, sent))

        def is_randomness_expected() -> bool:
            return bool(self._sessions.call("is_randomness_expected", wire.group())[0])

        if finding := find_batch_dependence(sample, score, batch_results, is_randomness_expected):
            raise JobError(
                f"The results of the R function {self._signature.name} depend on the batch: {finding}. A row's result "
                "must depend only on that row, so save means, scales and factor levels with the model, or pass levels= "
                "(--levels), and keep the rows in order. If the function draws random numbers or reads the clock, "
                "pass verify=False (--no-verify)."
            )

    def _for_r(self, rows: pl.DataFrame) -> tuple[pl.DataFrame, pl.Series | None]:
        """The columns in the types that R is to get, and the cause for each row that has no such values."""
        columns, causes = [], []
        for name in self._signature.given:
            column, cause = self._convert_column(rows[name])
            columns.append(column)
            causes += [] if cause is None else [cause]
        return pl.DataFrame(columns), pl.select(pl.coalesce(causes)).to_series() if causes else None

    def _convert_column(self, column: pl.Series) -> tuple[pl.Series, pl.Series | None]:
        name = column.name
        if name in self._signature.levels:
            return apply_declared_levels(column, self._signature.levels[name], is_untyped_text=name in self._from_text)
        column, causes = text_types.for_r(column, self._types[name]) if name in self._types else (column, None)
        return self._with_levels(column), causes

    def _get_input_kind(self, column: pl.Series) -> InputKind:
        declared_type = self._signature.types.get(column.name)
        if column.name in self._signature.levels:
            return InputKind.ORDERED if declared_type == "ordered" else InputKind.DECLARED_LEVELS
        if column.dtype == pl.Enum and column.name not in self._trained:
            return InputKind.DECLARED_LEVELS
        if column.dtype == pl.Categorical:
            return InputKind.BATCH_LEVELS
        return InputKind.INFERRED_NUMBER if column.dtype.is_numeric() and declared_type is None else InputKind.OTHER

    def _with_levels(self, column: pl.Series) -> pl.Series:
        trained = self._trained.get(column.name)
        if trained is None:
            return column
        if column.name in self._from_text and column.dtype in (pl.String, pl.Categorical) and "" in trained.levels:
            column = column.fill_null("")  # As read.csv gave it to the model.
        is_free_text = column.dtype in (pl.String, pl.Enum) and column.name not in self._types
        is_factor = column.dtype == pl.Categorical or (is_free_text and trained.needs_factor)
        return with_levels(column, trained.levels) if is_factor else column

    def _through_r(self, rows: pl.DataFrame, sent: pl.DataFrame) -> tuple[pl.DataFrame, pl.Series | None]:
        returned, errors = self._score(sent)
        columns = [self._unify_logical(column) for column in self._columns(returned, rows, sent)]
        self._check_names([column.name for column in columns])
        self._verify_batch(rows, sent, columns)
        return set_columns(rows, columns), errors

    def _unify_logical(self, column: pl.Series) -> pl.Series:
        """`ifelse(test, 2, FALSE)` is logical in a batch where `test` is never true, and numeric in any other."""
        is_numeric = column.dtype.is_numeric()
        if self._signature.returns is not None or not (is_numeric or column.dtype == pl.Boolean):
            return column
        was_numeric = self._was_numeric.setdefault(column.name, is_numeric)
        if is_numeric and not was_numeric:
            raise JobError(
                f"{self._signature.name} returned {column.name!r} as logical for one batch and as numeric for another. "
                "Declare its type with returns= (--returns)."
            )
        return column.cast(pl.Int32) if was_numeric and not is_numeric else column

    def _score(self, sent: pl.DataFrame) -> tuple[_Returned, pl.Series | None]:
        """The results in the order of `sent`, and the errors of single records."""
        try:
            return self._score_once(sent)
        except RowFailure as failure:
            if sent.height > 1 or self._signature.per_row:
                raise
            single_row_failure = failure
        # Some functions fail on any one-row frame. For one row, `poly(x, y)` takes y for the degree.
        try:
            returned, _ = self._copy_for_trial()._score_once(sent[[0] * SINGLE_ROW_COPIES])
        except RowFailure:
            if self._fails_on_single_rows:
                raise
            raise single_row_failure from None
        self._fails_on_single_rows = True
        return _take_first_row(returned), None

    def _score_once(self, sent: pl.DataFrame) -> tuple[_Returned, pl.Series | None]:
        if sent.height > 1 and any(column.dtype == pl.Int32 and column.min() == to_r.NA_INTEGER for column in sent):
            raise RowFailure("R's integer cannot hold it, so its row goes alone, as a double")
        result = self._ask(sent)
        if result.rows != sent.height:
            returned = self._among_copies(sent, result.rows)
        elif self._signature.per_row:
            returned = self._unpack(result)
        else:
            returned = self._in_order(self._unpack(result), sent, result.shuffled)
        return returned, result.errors

    def _pack(self, sent: pl.DataFrame) -> wire.Encoded:
        packed = [
            (to_r.pack_integer64 if self._is_integer64(column) else to_r.pack_column)(column, column.name)
            for column in sent
        ]
        rows, goes_on = wire.integers(np.array([sent.height])), wire.logicals(np.array([self._signature.goes_on]))
        names = to_r.names([self._spelling.in_r(name) for name in sent.columns])
        kinds = wire.texts(*(self._get_input_kind(column) for column in sent))
        return wire.group(names, wire.group(*packed), kinds, rows, goes_on)

    def _is_integer64(self, column: pl.Series) -> bool:
        return column.dtype == pl.Int64 and self._types.get(column.name) == "integer64"

    def _ask(self, sent: pl.DataFrame) -> _Result:
        action = "call_on_rows" if self._signature.per_row else "call_on_sample" if self._is_trial else "call_on_batch"
        try:
            rows, names, columns, errors, shuffled = self._sessions.call(action, self._pack(sent), quiet=self._is_trial)
        except RowFailure as failure:
            if sent.height > 1 and not self._signature.per_row and "condition has length > 1" in str(failure):
                self._notice(
                    f"{self._signature.name} seems written for one record, so it is called again and again on fewer "
                    "rows. per_row=True (--per-row) is much faster."
                )
            self._failed_rows += sent.height == 1
            if sent.height == 1 and not self._has_worked and self._failed_rows == _ROWS_TO_BE_SURE:
                self._notice(f"{self._signature.name} has failed on every row so far, which is slow. {failure}")
            raise RowFailure(f"{str(failure).rstrip('.')}{self._spelling.advice}") from None
        self._has_worked = True
        named = {
            name and self._spelling.in_job(name): packed for name, packed in zip(text_of(names), columns, strict=True)
        }
        if len(named) < len(columns):
            raise RError(f"{self._signature.name} returned two columns of one name: {text_of(names).to_list()}.")
        if any(packed is None and name not in sent.columns for name, packed in named.items()):
            raise malformed("it keeps a column that was not sent")
        return _Result(int(rows[0]), named, None if errors is None else text_of(errors), bool(shuffled[0]))

    def _among_copies(self, sent: pl.DataFrame, found: int) -> _Returned:
        """For a result of the wrong length. R drops a matrix of one row to a vector, so a lone row is sent repeated."""
        if sent.height == 1 and found > 1:
            result = self._ask(sent[[0] * (found + 1)])
            if result.rows == found + 1:
                return _take_first_row(self._unpack(result))
        raise self._wrong_length(sent, found)

    def _wrong_length(self, sent: pl.DataFrame, found: int) -> Exception:
        """A row failure if it drops or repeats certain rows, as `na.omit` does. Otherwise no row is to blame."""
        message = (
            f"{self._signature.name} returned a result of length {found:,} for {sent.height:,} "
            f"row{'s' if sent.height > 1 else ''}. It must return a vector or a data frame with one value for each row"
        )
        half = sent.height // 2
        if not half or self._is_trial or self._ask(sent[:half]).rows + self._ask(sent[half:]).rows == found:
            return RowFailure(message + self._spelling.advice)
        return RError(f"{message}; for a function of one record, give per_row=True (--per-row).")

    def _unpack(self, result: _Result) -> _Returned:
        returned: _Returned = {}
        for key, packed in result.columns.items():
            name = self._signature.name if key is None else key
            if not name or name.startswith(HIDDEN):
                raise RError(f"{self._signature.name} returned a column with the name {name!r}. Give it another.")
            column = returned[key] = (
                None if packed is None else unpack_column(packed, (name,), self._shapes).alias(name)
            )
            if column is not None and len(column) != result.rows:
                raise RowFailure(f"R gave {len(column):,} values of {name!r} for {result.rows:,} rows")
        return returned

    def _in_order(self, returned: _Returned, sent: pl.DataFrame, shuffled: bool) -> _Returned:
        """Undoes a change of row order, such as R's `merge` makes, going by the columns that were sent."""
        changed = [(sent[name], column) for name in sent.columns if (column := returned.get(name)) is not None]
        pairs = [pair for columns in changed if (pair := same_values(*columns))]
        if all(ours.equals(theirs) for ours, theirs in pairs):
            if shuffled:  # The row names cannot undo it, since they may be those of a table that it looks up.
                raise self._other_order(sent)
            return returned
        pairs += [(sent[name], sent[name]) for name in sent.columns if name in returned and returned[name] is None]
        ours, theirs = (pl.DataFrame(list(side)) for side in zip(*pairs, strict=True))
        places = places_in(theirs, ours)
        if places is not None and (ours.width == sent.width or ours.hash_rows().is_unique().all()):
            # A function that only changes values may happen to swap them. It would also change the row by itself.
            moved = sent.filter(ours.hash_rows() != theirs.hash_rows()).head(1)
            alone = self._unpack(self._ask(moved))
            if all((column := alone.get(name)) is None or same_values(moved[name], column) for name in ours.columns):
                return {key: column if column is None else column.gather(places) for key, column in returned.items()}
        raise self._other_order(sent)

    def _other_order(self, sent: pl.DataFrame) -> RowFailure:
        if sent.height >= _ROWS_TO_BE_SURE:
            self._notice(
                f"{self._signature.name} seems to return its rows in another order, so it is called again and again on "
                "fewer rows. Keeping their order, or returning all their columns, is much faster."
            )
        return RowFailure("R returned the rows in another order")  # A single row has only one.

    def _columns(self, returned: _Returned, rows: pl.DataFrame, sent: pl.DataFrame) -> list[pl.Series]:
        """The columns that the result sets."""
        declared, columns = self._signature.returns or {}, []
        for key, column in returned.items():
            if key is not None and key in sent.columns and declared.get(key, pl.String) == pl.String:
                if column is not None or key in declared:
                    columns.append(rows[key] if column is None else merge(rows[key], sent[key], column))
            else:
                columns.append(sent[str(key)] if column is None else column)
        return columns

    def _check_names(self, found: list[str]) -> None:
        """A record may leave out a declared field, which is then null."""
        declared = self._signature.returns
        if declared is not None and (
            set(found) - set(declared) if self._signature.per_row else set(found) ^ set(declared)
        ):
            raise JobError(f"{self._signature.name} set the columns {found}, but returns= declares {list(declared)}.")


def _take_first_row(returned: _Returned) -> _Returned:
    return {key: column if column is None else column[:1] for key, column in returned.items()}
