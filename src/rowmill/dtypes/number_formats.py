"""Normalizes numbers that are written with a decimal comma or thousands separators."""

import polars as pl


def remove_thousands_separators(text: pl.Series, mark: str, decimal_mark: str) -> pl.Series:
    """Rewrites the numbers whose digits are grouped, such as 1,234.5 or 12,34,567, and leaves all other text."""
    marks = " \u00a0\u202f\u2009" if mark == " " else "'\u2019" if mark == "'" else mark
    grouped = rf"[1-9]\d{{0,2}}(([{marks}]\d{{3}})+|([{marks}]\d\d)+[{marks}]\d{{3}})"
    is_number = text.str.contains(rf"^\s*[-+\u2212]?{grouped}([{decimal_mark}]\d*)?\s*$")
    return text.str.replace_all(f"[{marks}]", "").zip_with(is_number, text)


def replace_decimal_commas(text: pl.Series) -> pl.Series:
    """Rewrites the numbers that have a decimal comma, such as 1.234,5, and leaves all other text."""
    is_number = text.str.contains(r"^\s*[-+]?(\d{1,3}(\.\d{3})+|\d*),\d+([eE][-+]?\d+)?\s*$")
    return text.str.replace_many([".", ","], ["", "."]).zip_with(is_number, text)
