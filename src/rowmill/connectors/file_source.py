"""Files, named by a path, a directory, a glob or a regular expression, as an input."""

import glob
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import polars as pl

from rowmill.connectors.allowance import allowance
from rowmill.connectors.csv_known import KnownHeaders
from rowmill.connectors.csv_reader import CsvReader
from rowmill.connectors.files.listing import (
    Entry,
    FileSystem,
    LocalFileSystem,
    expand_glob,
    get_glob_root,
    has_wildcard,
    join_path,
    list_dataset,
)
from rowmill.connectors.files.partitions import (
    Partition,
    PartitionReader,
    infer_partition_types,
    parse_partition,
    select_partition_directories,
)
from rowmill.connectors.formats.registry import READ_OPTIONS, Format, format_of
from rowmill.connectors.input_file import STANDARD, InputFile
from rowmill.connectors.object_store import ObjectFileSystem, Store, StoredObject
from rowmill.connectors.options import ReadOptions
from rowmill.connectors.typed import with_types
from rowmill.errors import InputError, JobError, closest
from rowmill.protocols import Cluster, InputPart, Reader, Source
lazy from rowmill.connectors.formats.arrow_reader import ArrowReader
lazy from rowmill.connectors.formats.parquet_reader import ParquetReader
lazy from rowmill.connectors.formats.parquet_row_groups import open_row_group_reader

_DELIMITED = (None, "csv", "tsv")


class DataFile(NamedTuple):
    location: str | StoredObject
    # The directories of its path that are Hive partitions, such as `status=open`.
    partition_directories: tuple[str, ...]
    is_regular_file: bool

    @property
    def name(self) -> str:
        return self.location if isinstance(self.location, str) else self.location.name


class FileReader(NamedTuple):
    reader: Reader
    format_name: str | None


@dataclass(frozen=True)
class FileSource(Source):
    pattern: str
    options: ReadOptions
    # Where the pattern names objects, and not local files.
    store: Store | None = None
    cluster: Cluster | None = field(default=None, repr=False, compare=False)
    # The `column=value` directories in `pattern` that lie below a directory shared with the push's other inputs.
    partition_directories: tuple[str, ...] = ()
    # Those of all the push's inputs, from which the columns' types are inferred.
    sibling_partitions: Sequence[tuple[str, ...]] = field(default=(), repr=False, compare=False)

    @property
    def files(self) -> Sequence[Path] | None:
        if self.store:
            return None
        data_files = self._list_data_files()
        if not all(data_file.is_regular_file for data_file in data_files):
            return None
        return [Path(data_file.name) for data_file in data_files]

    def list_parts(self) -> Sequence[InputPart] | None:
        parts = []
        for data_file in self._list_data_files():
            location = data_file.location
            if isinstance(location, StoredObject) and location.etag:
                name = location.name.rpartition("/")[2]
                part = InputPart(name, location.name, location.size, partial(str, location.etag))
            elif isinstance(location, str) and data_file.is_regular_file:
                part = InputPart.from_file(Path(location))
            else:
                return None
            # A partition's directories hold values of its rows, so they count as content.
            selection = "/".join(data_file.partition_directories) or None
            if self.options.sheet:
                selection = f"{selection} {self.options.sheet}"
            name = "/".join([*data_file.partition_directories, part.name])
            parts.append(replace(part, name=name, selection=selection))
        return parts

    def spread(self, cluster: Cluster) -> Source:
        return replace(self, cluster=cluster)

    def open(self, notice: Callable[[str], None]) -> Sequence[Reader]:
        data_files = self._list_data_files()
        self.options.require_applicable(self._get_applicable_options(data_files), self._describe_formats(data_files))
        known = KnownHeaders()
        readers = [self._reader(data_file.location, notice, known) for data_file in data_files]
        delimited = [reader for reader, _ in readers if isinstance(reader, CsvReader)]
        joined = sum(one.size for one in delimited if one.is_small)
        allowance.expect([joined, *(one.size for one in delimited if not one.is_small)] if delimited else [])
        partitions = [parse_partition(data_file.partition_directories) for data_file in data_files]
        partition_types = infer_partition_types([*partitions, *map(parse_partition, self.sibling_partitions)])
        return [
            self._add_conversions(reader, partition, partition_types)
            for reader, partition in zip(readers, partitions, strict=True)
        ]

    def get_applicable_options(self) -> frozenset[str]:
        """Return the names of the options that the format of at least one file takes."""
        return self._get_applicable_options(self._list_data_files())

    def _get_applicable_options(self, data_files: Sequence[DataFile]) -> frozenset[str]:
        name_by_extension = {
            data_file.name.rpartition("/")[2].partition(".")[2]: data_file.name for data_file in data_files
        }
        formats = {self._get_format(name).name for name in name_by_extension.values()}
        return frozenset().union(*(READ_OPTIONS[name] for name in formats))

    def _describe_formats(self, data_files: Sequence[DataFile]) -> str:
        return f"{self.pattern}, whose format is {self._get_format(data_files[0].name).name or 'csv'}"

    def _get_format(self, path: str) -> Format:
        return format_of(path, self.options.format, self.options.layout is not None, reading=True)

    def _add_conversions(
        self, file_reader: FileReader, partition: Partition, partition_types: Mapping[str, pl.DataType]
    ) -> Reader:
        reader, format_name = file_reader
        if partition:
            # Like the file's own columns, a partition column of delimited text stays text until `types=` converts it.
            reader = PartitionReader(reader, partition, {} if format_name in _DELIMITED else partition_types)
        handles_null = format_name in (*_DELIMITED, "excel")
        return with_types(reader, self.options, () if handles_null else self.options.null)

    def _list_data_files(self) -> list[DataFile]:
        objects = ObjectFileSystem(self.store) if self.store else None
        try:
            entries, root = self._list_entries(objects or LocalFileSystem())
        except OSError as error:
            path = f"{error.filename}: " if error.filename not in (None, self.pattern) else ""
            raise InputError(f"Cannot read {self.pattern}: {path}{error.strerror or error}.") from None
        if not entries:
            raise self._nothing_named()
        if self.options.match is not None:
            entries = [entry for entry in entries if re.fullmatch(self.options.match, entry.name)]
        if not entries:
            raise InputError(
                f"No file in {self.pattern} has a name that matches {self.options.match} from start to end."
            )
        return [
            DataFile(
                objects.get_object(entry) if objects else entry.path,
                (*self.partition_directories, *select_partition_directories(entry.path.removeprefix(root))),
                entry.is_regular_file,
            )
            for entry in sorted(entries, key=lambda entry: entry.path)
        ]

    def _list_entries(self, file_system: FileSystem) -> tuple[list[Entry], str]:
        """Return the files, and the prefix of their paths below which directories may be partitions."""
        entry = Entry(STANDARD, False) if self.pattern == STANDARD else file_system.get_entry(self.pattern)
        if entry is None:
            return expand_glob(self.pattern, file_system), get_glob_root(self.pattern)
        if not entry.is_directory:
            return [entry], self.pattern
        if self.options.match is not None:
            return [child for child in file_system.list_directory(self.pattern) if not child.is_directory], self.pattern
        entries = list(list_dataset(self.pattern, file_system))
        if not entries:
            raise OSError("the directory has no data files")
        path_by_format = {format_of(child.path, None, reading=True).name: child.path for child in entries}
        if len(path_by_format) > 1:
            first, second, *_ = sorted(path_by_format.values())
            example = join_path(self.pattern, "**/*" + "".join(Path(first).suffixes[-1:]))
            raise OSError(
                f"the directory has files of several formats, such as {first} and {second}. "
                f"Select its files with a glob, such as {example}"
            )
        return entries, self.pattern

    def _nothing_named(self) -> InputError:
        if glob.escape(self.pattern) != self.pattern:
            return InputError(f"No file matches {self.pattern}.")
        path, meant = Path(self.pattern), None
        with suppress(OSError):
            meant = closest(path.name, (one.name for one in itertools.islice(path.parent.iterdir(), 2000)))
        advice = f" Did you mean {path.parent / meant}?" if meant else ""
        return InputError(f"There is no file {self.pattern}.{advice}")

    def _reader(self, found: str | StoredObject, notice: Callable[[str], None], known: KnownHeaders) -> FileReader:
        format = self._get_format(found if isinstance(found, str) else found.name)
        file = InputFile(found, format.compression, self.options.encoding)
        if format.compression == "zip":
            format = self._get_format(f"{file.member_name()}.zip")
        if format.name is None or format.name in _DELIMITED:
            default_sep = "\t" if format.name == "tsv" else ","
            return FileReader(CsvReader(file, default_sep, self.options, notice, self.cluster, known), format.name)
        return FileReader(self._reader_of(format.name, file, notice), format.name)

    def _reader_of(self, format: str, file: InputFile, notice: Callable[[str], None]) -> Reader:
        """Each is imported on demand, so that a job on delimited text starts without them."""
        options = self.options
        if format == "parquet":
            is_fetched = file.stored or self.cluster
            return (open_row_group_reader(file, self.cluster) if is_fetched else None) or ParquetReader(file)
        if format == "arrow":
            return ArrowReader(file)
        if format in ("json", "jsonl"):
            from rowmill.connectors.json_array import JsonArrayReader, starts_with_array
            from rowmill.connectors.json_reader import JsonLinesReader

            if format == "json" or starts_with_array(file):
                return JsonArrayReader(file, options.skip, notice)
            return JsonLinesReader(file, options.skip, notice, self.cluster)
        if format == "mxm":
            from rowmill.connectors.mxm import MxmReader

            return MxmReader(file, options.skip)
        if format == "excel":
            from rowmill.connectors.excel_reader import ExcelReader

            return ExcelReader(file, options, notice)
        from rowmill.connectors.binary_reader import BinaryReader

        if not options.layout:
            raise JobError(f"{file.name} holds binary records. Describe their fields with layout= (--layout).")
        return BinaryReader(file, options.layout, options.skip, options.encoding)


def share_partition_root(sources: Sequence[Source]) -> list[Source]:
    """Give inputs from several partitions of one dataset their partition columns, as a glob over them would have.

    A shell expands `orders/*/*.parquet` to one input for each file.
    """
    file_sources = [source for source in sources if isinstance(source, FileSource)]
    if len(file_sources) != len(sources) or len(sources) < 2 or not all("=" in one.pattern for one in file_sources):
        return list(sources)
    paths = [_get_literal_directory(source).split("/") for source in file_sources]
    root_depth = sum(1 for _ in itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False)))
    partitions = [select_partition_directories("/".join(path[root_depth:])) for path in paths]
    if len({tuple(parse_partition(partition)) for partition in partitions}) > 1:
        return list(sources)
    distinct_partitions = list(dict.fromkeys(partitions))
    return [
        replace(source, partition_directories=partition, sibling_partitions=distinct_partitions)
        for source, partition in zip(file_sources, partitions, strict=True)
    ]


def _get_literal_directory(source: FileSource) -> str:
    """Return the directory that the pattern names or is in, with a separator at its end."""
    is_directory = not has_wildcard(source.pattern) and Path(source.pattern).is_dir()
    return join_path(source.pattern, "") if is_directory else get_glob_root(source.pattern)
