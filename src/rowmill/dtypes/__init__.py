"""The type system: one promotion rule, one lossless cast, and comparison by value."""

from rowmill.dtypes.comparison import find_differences
from rowmill.dtypes.conversion import (
    cast_columns,
    cast_columns_or_raise,
    cast_losslessly,
    choose_lossless_type,
    concat_losslessly,
    convert_values,
)
from rowmill.dtypes.json_inference import count_leaf_fields, infer_json_schema, infer_json_type
from rowmill.dtypes.keys import cast_keys
from rowmill.dtypes.names import parse_type
from rowmill.dtypes.nested import (
    has_non_finite,
    iterate_leaf_types,
    iterate_leaves,
    make_nulls,
    map_leaves,
    replace_floats_with_text,
    replace_leaf_types,
    set_nulls,
    split_into_lists,
)
from rowmill.dtypes.number_formats import remove_thousands_separators, replace_decimal_commas
from rowmill.dtypes.parsing import MAX_EXACT_FLOAT_INTEGER
from rowmill.dtypes.promotion import (
    MAX_DECIMAL_PRECISION,
    ColumnTypes,
    find_conflicts,
    get_bit_width,
    is_text,
    merge_schemas,
    promote_schemas,
    promote_types,
    resolve_naive_as_utc,
)
from rowmill.dtypes.python_objects import BUILD_ERRORS, build_column, build_typed_variants
from rowmill.dtypes.text import (
    NUMBER_MARKER,
    UNITS_PER_SECOND,
    format_as_text,
    format_for_message,
    prepare_dates,
    replace_unformattable_dates,
    require_formattable,
    unquote_marked_numbers,
)
from rowmill.dtypes.time_zones import CSV_PATTERN, JSON_PATTERN

__all__ = [
    "BUILD_ERRORS",
    "CSV_PATTERN",
    "JSON_PATTERN",
    "MAX_DECIMAL_PRECISION",
    "MAX_EXACT_FLOAT_INTEGER",
    "NUMBER_MARKER",
    "UNITS_PER_SECOND",
    "ColumnTypes",
    "build_column",
    "build_typed_variants",
    "cast_columns",
    "cast_columns_or_raise",
    "cast_keys",
    "cast_losslessly",
    "choose_lossless_type",
    "concat_losslessly",
    "convert_values",
    "count_leaf_fields",
    "find_conflicts",
    "find_differences",
    "format_as_text",
    "format_for_message",
    "get_bit_width",
    "has_non_finite",
    "infer_json_schema",
    "infer_json_type",
    "is_text",
    "iterate_leaf_types",
    "iterate_leaves",
    "make_nulls",
    "map_leaves",
    "merge_schemas",
    "parse_type",
    "prepare_dates",
    "promote_schemas",
    "promote_types",
    "remove_thousands_separators",
    "replace_decimal_commas",
    "replace_floats_with_text",
    "replace_leaf_types",
    "replace_unformattable_dates",
    "require_formattable",
    "resolve_naive_as_utc",
    "set_nulls",
    "split_into_lists",
    "unquote_marked_numbers",
]
