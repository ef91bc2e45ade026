"""Escaped text and tables for model cards and other Markdown files."""

import re
from typing import Any

MARKUP_PATTERN = re.compile(r"[^\w .,%+×/@-]|@(?!\d+$)|(?<!\w)_")
"""Every character outside a safe set, an @ except in a suffix such as AP@25, and a word's leading underscore."""
MIN_COLUMN_WIDTH = 7


def escape_markdown(text: object) -> str:
    """`text` on one line, with every character that Markdown or HTML could interpret replaced by an entity."""
    line = " ".join(str(text).split())
    return MARKUP_PATTERN.sub(lambda match: f"&#{ord(match[0])};", line)


def format_markdown_table(rows: dict[str, dict[str, Any]]) -> list[str]:
    """The lines of a table of `rows[row_name][column_name]`, escaped. Terminals use `console.format_table`."""
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    cells = [["", *map(escape_markdown, columns)]]
    for name, row in rows.items():
        cells.append([escape_markdown(name), *(_format_cell(row.get(column)) for column in columns)])
    name_width, *widths = (max(MIN_COLUMN_WIDTH, *map(len, column)) for column in zip(*cells, strict=True))
    header, *body = (" | ".join([name.ljust(name_width), *map(str.rjust, values, widths)]) for name, *values in cells)
    delimiter = "|".join(["-" * (name_width + 2), *("-" * (width + 1) + ":" for width in widths)])
    return [f"| {header} |", f"|{delimiter}|", *(f"| {line} |" for line in body)]


def _format_cell(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.3g}" if isinstance(value, float) else escape_markdown(value)
