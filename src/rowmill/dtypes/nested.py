"""Helpers for list, array, map and struct columns. A leaf is a value, at any depth, that is none of those."""

from collections.abc import Callable, Iterator

import polars as pl

from rowmill.columns import DataType, escape_name


def make_nulls(dtype: DataType, length: int, name: str = "") -> pl.Series:
    return pl.Series(name, dtype=dtype).clear(length)


def set_nulls(values: pl.Series, mask: pl.Series) -> pl.Series:
    """Return `values` with null where `mask` is true. Unlike `Series.set`, this accepts every type."""
    if not mask.any():
        return values
    indices = pl.int_range(len(values), dtype=pl.UInt32, eager=True)
    return values.gather(indices.set(mask.fill_null(False), None))


def split_into_lists(items: pl.Series, lengths: pl.Series) -> pl.Series:
    """Split `items` into lists with these `lengths`. A null length gives a null list."""
    ends = lengths.fill_null(0).cum_sum()
    indices = pl.int_ranges(ends - lengths, ends, dtype=pl.UInt32, eager=True)
    return pl.select(pl.lit(items).implode().list.gather(indices)).to_series()


def flatten_lists(values: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return the items of a list, array or map column, and the lengths that `split_into_lists` takes."""
    values = escape_name(values)
    if isinstance(values.dtype, pl.Map):
        values = values.map.entries()
    elif isinstance(values.dtype, pl.Array):
        values = values.arr.to_list()
    return values.explode(empty_as_null=False, keep_nulls=False), values.list.len()


def build_structs(fields: list[pl.Series], is_null: pl.Series) -> pl.Series:
    structs = pl.DataFrame(fields).to_struct() if fields else pl.Series([{}] * len(is_null), dtype=pl.Struct({}))
    return set_nulls(structs, is_null)


def get_fields(structs: pl.Series) -> dict[str, pl.Series]:
    return {field.name: field for field in structs.struct.unnest().get_columns()}


def get_item_type(dtype: pl.List | pl.Array | pl.Map) -> DataType:
    return pl.Struct({"key": dtype.key, "value": dtype.value}) if isinstance(dtype, pl.Map) else dtype.inner


def iterate_leaf_types(dtype: DataType) -> Iterator[DataType]:
    if isinstance(dtype, pl.Struct):
        for field in dtype.fields:
            yield from iterate_leaf_types(field.dtype)
    elif isinstance(dtype, pl.List | pl.Array | pl.Map):
        yield from iterate_leaf_types(get_item_type(dtype))
    else:
        yield dtype


def iterate_leaves(values: pl.Series, is_selected: Callable[[DataType], bool]) -> Iterator[pl.Series]:
    """Yield the leaves whose type `is_selected` accepts, one series for each path."""
    if not any(map(is_selected, iterate_leaf_types(values.dtype))):
        return
    if isinstance(values.dtype, pl.Struct):
        for field in get_fields(values).values():
            yield from iterate_leaves(field, is_selected)
    elif values.dtype.is_nested():
        yield from iterate_leaves(flatten_lists(values)[0], is_selected)
    else:
        yield escape_name(values)


def map_leaves(
    values: pl.Series, is_selected: Callable[[DataType], bool], transform: Callable[[pl.Series], pl.Series]
) -> pl.Series:
    """Apply `transform` to the leaves whose type `is_selected` accepts. An array with such leaves becomes a list."""
    if not any(map(is_selected, iterate_leaf_types(values.dtype))):
        return values
    if isinstance(values.dtype, pl.Struct):
        fields = [map_leaves(field, is_selected, transform) for field in get_fields(values).values()]
        return build_structs(fields, escape_name(values).is_null()).alias(values.name)
    if not values.dtype.is_nested():
        return transform(escape_name(values)).alias(values.name)
    items, lengths = flatten_lists(values)
    lists = split_into_lists(map_leaves(items, is_selected, transform), lengths).alias(values.name)
    return lists.list.to_map() if isinstance(values.dtype, pl.Map) else lists


def replace_leaf_types(dtype: DataType, replace: Callable[[DataType], DataType]) -> DataType:
    if isinstance(dtype, pl.Struct):
        return pl.Struct({field.name: replace_leaf_types(field.dtype, replace) for field in dtype.fields})
    if isinstance(dtype, pl.List):
        return pl.List(replace_leaf_types(dtype.inner, replace))
    if isinstance(dtype, pl.Array):
        return pl.Array(replace_leaf_types(dtype.inner, replace), dtype.size)
    if isinstance(dtype, pl.Map):
        return pl.Map(replace_leaf_types(dtype.key, replace), replace_leaf_types(dtype.value, replace))
    return replace(dtype)


def replace_floats_with_text(dtype: DataType) -> DataType:
    return replace_leaf_types(dtype, lambda leaf: pl.String if leaf.is_float() else leaf)


def has_non_finite(values: pl.Series) -> bool:
    return not all(floats.is_finite().all() for floats in iterate_leaves(values, lambda leaf: leaf.is_float()))
