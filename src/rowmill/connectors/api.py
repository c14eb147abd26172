"""`read`, `write` and `collect`: from what a user names to the connector for it, which is imported only then."""

import importlib
import os
import re
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any, cast

from rowmill.columns import Names, as_names
from rowmill.connectors.database.address import Address, address_of, refuse_mistyped_address
from rowmill.connectors.file_format import FileFormat
from rowmill.connectors.file_names import Pattern
from rowmill.connectors.file_output import FileOutput, is_stream
from rowmill.connectors.file_source import FileSource, share_partition_root
from rowmill.connectors.formats.registry import FORMATS, READ_OPTIONS, format_of
from rowmill.connectors.layout import Layout, as_layout
from rowmill.connectors.memory import Collect, MemorySource
from rowmill.connectors.object_store import Store, is_object_address
from rowmill.connectors.options import CONVERSION_OPTIONS, DATABASE_OPTIONS, ReadOptions, separator
from rowmill.connectors.writer import Writer, WriterOutput
from rowmill.dtypes import parse_type
from rowmill.errors import JobError
from rowmill.protocols import Output, Source

PathLike = str | os.PathLike[str]
_SERVICES = {"kafka": "a topic", "hbase": "an HBase table"}
_URL = re.compile(r"([^/@=]+)://")
_CONNECTION_STRING = re.compile(r"[\s;](password|pwd) *=|^(password|pwd) *=\S*[\s;]", re.IGNORECASE)


def read(
    path: Any,
    format: str | None = None,
    sep: str | None = None,
    header: bool | None = None,
    names: Names | None = None,
    types: Mapping[str, Any] | None = None,
    encoding: str | None = None,
    follow: bool = False,
    *,
    skip: int = 0,
    skip_footer: int | None = None,
    null: Names | None = None,
    quote: bool | None = None,
    ragged: bool = False,
    totals: str | None = None,
    units: str | None = None,
    decimal_comma: bool = False,
    thousands: str | None = None,
    date_format: str | None = None,
    match: str | None = None,
    sheet: str | None = None,
    layout: Mapping[str, str] | None = None,
    byte_order: str = "little",
    table: str | None = None,
    query: str | None = None,
    metadata: Names | None = None,
    group: str | None = None,
    start: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Source:
    """An input with options. Nothing is opened until a push.

    Args:
        path: A file, a glob, a dataset's directory, "-" for standard input, objects such as "s3://bucket/*.csv", the
            address of a database, a topic or an HBase table, a Polars, pandas or Arrow table, or an iterable of dicts.
        format: csv, tsv, jsonl, json, parquet, arrow, xlsx, binary or mxm (musiXmatch lyrics), with ".gz", ".zst",
            ".bz2", ".xz" or ".zip" if compressed. By default, the extension.
        sep: The separator. By default, whichever of comma, tab, semicolon and bar the first lines use.
        header: Whether the first line names the columns. By default it does, unless `names` is given.
        names: The column names.
        types: A type for each column that should not stay text: a Polars type, a Python type or a name like "int".
        encoding: The text's encoding. By default UTF-8, or what a byte order mark says.
        follow: Go on reading a topic as it grows, until the job is stopped. It needs `checkpoint=`.
        skip: How many lines to pass over before the header, or bytes before binary records.
        skip_footer: How many non-empty lines to drop at the end of delimited text or a sheet. By default, lines that
            look like a footer are refused; 0 reads them as records.
        null: Unquoted text that means a missing value, besides the empty field.
        quote: False if double quotes are plain text, True if they enclose fields. By default they enclose fields, but
            tab- or bar-separated text is refused if a pair of them would join lines that are complete records.
        ragged: Pad short rows with nulls and cut long ones, instead of treating them as bad rows.
        totals: "keep" or "drop" a last row that looks like a row of totals. By default it is a bad row.
        units: "keep" or "drop" a row of units, such as kg and $, under the header. By default it is refused.
        decimal_comma: Read 1,5 as 1.5.
        thousands: The mark that groups the digits of numbers: a comma, a point, a space or an apostrophe.
        date_format: The strftime pattern of the columns that `types` makes dates or times of day with a date.
        match: A regular expression. Of the folder or glob in `path`, only files whose whole name it matches are read.
        sheet: The name of a workbook's sheet, needed if several hold tables.
        layout: The fields of fixed-width binary records, in order, as in {"id": "int32", "name": "text:20"}.
        byte_order: "little" or "big", for the numbers of a layout.
        table: A database's table or view, needed if it has several.
        query: SQL whose result is read instead of a table.
        metadata: Which of a message's key, partition, offset and time become the columns `_key`, `_partition`, ...
        group: The consumer group that shows a checkpointed job's offsets, and that its copies share.
        start: Where a job with no stored position starts in a topic: "earliest", the default, or "latest".
            With "group", it continues from the offsets of `group`.
            With "after-gap", a job whose position is gone goes on from the oldest message.
        settings: Passed to the client of Kafka, HBase or an object store, as in {"security.protocol": "SASL_SSL"}.
    """
    if types is not None and not isinstance(types, Mapping):
        raise JobError('types= maps column names to types, as in types={"age": int}.')
    options = ReadOptions(
        format=format,
        sep=separator(sep),
        header=not names if header is None else header,
        names=as_names(names),
        types={name: parse_type(wanted) for name, wanted in (types or {}).items()},
        encoding=encoding,
        skip=skip,
        null=as_names(null),
        skip_footer=skip_footer,
        quote=quote is not False,
        trusts_quotes=quote is True,
        ragged=ragged,
        totals=totals,
        units=units,
        decimal_comma=decimal_comma,
        thousands=thousands,
        date_format=date_format,
        match=match,
        sheet=sheet,
        layout=as_layout(layout, byte_order),
        table=table,
        query=query,
        follow=follow,
        metadata=as_names(metadata),
        group=group,
        start=start,
        settings=_as_settings(settings),
    )
    service = service_of(path)
    if service != "kafka":
        _refuse("an input that is not a topic", follow=follow, metadata=metadata, group=group, start=start)
    if service:
        _refuse("an input that is not a database", table=table, query=query)
        return cast(Source, _connector(service).source(path, options))
    if isinstance(path, str) and is_object_address(path):
        _refuse("an input that is not a database", table=table, query=query)
        return FileSource(path, options, Store.of(path, options.settings))
    _refuse("an input that is not a topic, an HBase table or in an object store", settings=settings)
    if address := database_address(path, format):
        from rowmill.connectors.database.database import Database
        from rowmill.connectors.database.source import DatabaseSource

        options.require_applicable(DATABASE_OPTIONS, "a database")
        return DatabaseSource(Database(address), options)
    if isinstance(path, str | os.PathLike):
        source = FileSource(_local(path), options)
        _refuse("an input that is not a database", table=table, query=query)
        return source
    options.require_applicable(CONVERSION_OPTIONS, "rows in memory")
    return MemorySource(path, options)


def find_foreign_options(paths: Iterable[str], options: Mapping[str, Any]) -> dict[str, frozenset[str]]:
    """Return, by path, the names of the arguments of `read` that apply to another of `paths` but not to that one.

    A command has one set of flags for all its inputs.
    """
    distinct_paths = dict.fromkeys(paths)
    if len(distinct_paths) < 2:
        return {}
    applicable = {path: _get_format_options(path, options) for path in distinct_paths}
    candidates = frozenset().union(*applicable.values()) - {"format", "layout", "settings", "table", "query"}
    return {path: candidates - names for path, names in applicable.items()}


def _get_format_options(path: str, options: Mapping[str, Any]) -> frozenset[str]:
    """A topic or an HBase table checks its own options, and counts as delimited text here."""
    if service_of(path):
        return READ_OPTIONS[None]
    if database_address(path, options.get("format")):
        return DATABASE_OPTIONS
    names = ("format", "match", "layout", *(["settings"] if is_object_address(path) else []))
    source = read(path, **{name: options[name] for name in names if name in options})
    assert isinstance(source, FileSource)
    return source.get_applicable_options()


def side_by_side(*inputs: Any) -> Source:
    """One input whose first row is made of the first record of each of these, and so on. They must be equally long.

    A column name that an earlier input has gets the input's number: `name`, `name_2`.
    """
    from rowmill.connectors.side_by_side import SideBySide

    if len(inputs) < 2:
        raise JobError("side_by_side needs at least two inputs.")
    return SideBySide(tuple(map(as_source, inputs)))


def write(
    path: PathLike | Writer,
    columns: Names | None = None,
    format: str | None = None,
    header: bool = True,
    table: str | None = None,
    key: Names | None = None,
    *,
    sep: str | None = None,
    append: bool = False,
    backup: bool = False,
    replace: bool = False,
    sheet: str | None = None,
    layout: Mapping[str, str] | None = None,
    byte_order: str = "little",
    settings: Mapping[str, Any] | None = None,
) -> Output:
    """A step that writes the rows that reach it. A file appears, or is replaced, when the push commits.

    Args:
        path: A file, "-" for standard output, the address of a database, a topic or an HBase table, or a `Writer`.
            In a file's name, `{column}` makes one file for each value, `{%Y-%m-%d}` stands for the time of the push,
            and `{###}` for the next number.
        columns: The columns to write, in this order. By default, all.
        format: As for `read`. Standard output is CSV by default.
        header: Whether delimited text or a sheet starts with the column names.
        table: The database's table, which is created if missing. Without `key` or `replace`, the rows are added.
        key: Columns of the table. The rows of each key that is written take the place of all that it had. For a topic
            they make the message's key, and for HBase the row key.
        sep: The separator of delimited text, if not the format's own.
        append: Add the rows to the file instead of replacing it.
        backup: Keep the file that is replaced, under its name plus ".bak".
        replace: Remove all the rows that the table had.
        sheet: The name of the workbook's sheet.
        layout: As for `read`. It also chooses the columns.
        byte_order: As for `read`.
        settings: As for `read`.
    """
    names, records = as_names(columns), as_layout(layout, byte_order)
    if service := service_of(path):
        _refuse(_SERVICES[service], table=table, backup=backup, replace=replace, sheet=sheet, layout=layout)
        connector, settings = _connector(service), _as_settings(settings)
        return cast(Output, connector.output(path, names, as_names(key), format, separator(sep), settings))
    if isinstance(path, str) and is_object_address(path):
        raise JobError(
            f"Outputs cannot go to {path.partition('://')[0]}://, since an object store cannot take part in the "
            "all-or-nothing commit. Write to a local or shared folder, and copy the files once the job has succeeded."
        )
    _refuse("an output that is neither a topic nor an HBase table", settings=settings)
    if isinstance(path, Writer):
        _refuse("a Writer", table=table, key=key, append=append, backup=backup, replace=replace, layout=layout)
        return WriterOutput(path, names)
    if not isinstance(path, str | os.PathLike):
        raise JobError(f"An output is a path, a database's address or a Writer, not {type(path).__name__}.")
    if address := database_address(path, format):
        _refuse("a database", backup=backup, sheet=sheet, layout=layout, sep=sep)
        return _table_output(address, table, as_names(key), names, append, replace)
    text = _local(path)
    _refuse("an output that is not a database", table=table, key=key, replace=replace)
    if records:
        _refuse("binary records, whose layout names the columns", columns=names)
        names = tuple(field.name for field in records.columns)
    file_format = _file_format(text, format, header, separator(sep), sheet, records)
    pattern = Pattern.parse(text)
    if len(pattern.parts) > 1 or ((append or backup) and not is_stream(text)):
        from rowmill.connectors.tracked_output import TrackedOutput

        return TrackedOutput(text, file_format, names, append, backup)
    return FileOutput(text.replace("{{", "{").replace("}}", "}"), file_format, names)


def _table_output(
    address: Address, table: str | None, key: tuple[str, ...], columns: tuple[str, ...], append: bool, replace: bool
) -> Output:
    from rowmill.connectors.database.database import Database
    from rowmill.connectors.database.output import TableOutput

    if not isinstance(table, str):
        raise JobError(f"Name the table to write in {address.name} with table= (--table).")
    if bool(key) + append + replace > 1:
        raise JobError("Give at most one of key=, append= and replace=.")
    return TableOutput(Database(address), table, "upsert" if key else "replace" if replace else "insert", key, columns)


def _file_format(
    path: str, given: str | None, header: bool, sep: str | None, sheet: str | None, layout: Layout | None
) -> FileFormat:
    format = format_of(path, given, layout is not None)
    if format.name is None and not is_stream(path):
        raise JobError(f"Cannot tell the format of {path!r}. Give format=, or use an extension: {', '.join(FORMATS)}.")
    if format.name == "binary" and layout is None:
        raise JobError(f"{path} is to hold binary records. Describe their fields with layout= (--output-layout).")
    if format.name == "excel" and (given or path).lower().endswith(("xlsm", "xlsb", "xls", "ods")):
        raise JobError(f"{path}: workbooks are written only as .xlsx.")
    if format.name != "excel":
        _refuse("a file that is not a workbook", sheet=sheet)
    return FileFormat(format.name or "csv", format.compression, header, sep, sheet, layout)


def collect(columns: Names | None = None) -> Collect:
    """A step that keeps the rows that reach it in memory. After a push they are in its `frame`."""
    return Collect(as_names(columns))


def as_source(data: Any) -> Source:
    return data if isinstance(data, Source) else read(data)


def as_sources(*inputs: Any) -> list[Source]:
    """Return the sources of the arguments of `push`, each of which may be a list of paths."""
    sources: list[Source] = []
    for data in inputs:
        is_list = isinstance(data, list | tuple) and bool(data)
        is_path_list = is_list and all(isinstance(item, str | os.PathLike) for item in data)
        sources += map(as_source, data if is_path_list else [data])
    return share_partition_root(sources)


def as_output(output: Output | PathLike | Writer) -> Output:
    if isinstance(output, Output):
        return output
    if not isinstance(output, str | os.PathLike | Writer):
        raise JobError(f"An output is a path, write(...) or collect(), not {type(output).__name__}.")
    return write(output)


def database_address(path: object, format: str | None) -> Address | None:
    """A file is not taken for a database by its extension if its format is given."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
    return address_of(text) if format is None or ":/" in text else None


def service_of(path: object) -> str | None:
    scheme = path.partition("://")[0].lower() if isinstance(path, str) and "://" in path else None
    return scheme if scheme in _SERVICES else None


def _connector(service: str) -> ModuleType:
    """Loaded on demand, so that jobs on files start without it. Each has the functions `source` and `output`."""
    return importlib.import_module(f"rowmill.connectors.{service}.api")


def _as_settings(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    if settings is not None and not isinstance(settings, Mapping):
        raise JobError('settings= maps names to values, as in settings={"security.protocol": "SSL"}.')
    return dict(settings or {})


def _refuse(what: str, **options: object) -> None:
    if given := [name for name, value in options.items() if value]:
        raise JobError(f"{given[0]}= does not apply to {what}.")


def _local(path: PathLike) -> str:
    """An address is refused here, since a message about it as a file would show its password."""
    text = os.fspath(path)
    if url := _URL.match(text):
        raise JobError(f"rowmill has no connector for {url[0]!r} addresses.")
    if _CONNECTION_STRING.search(text):
        raise JobError("Give a database as an address, such as postgresql://user:password@host:port/database.")
    refuse_mistyped_address(text)
    return os.path.expanduser(text)  # noqa: PTH111
