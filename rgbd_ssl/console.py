"""Terminal output: the logger, progress bars and tables. tqdm and rich are imported on use, for a fast --help."""

import io
import logging
import os
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm import tqdm

MAX_TABLE_WIDTH = 1000
LOG_INTERVAL_S = 30


class ConsoleHandler(logging.Handler):
    """Writes to stdout above any progress bar. Of several processes, only the first writes below WARNING."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        if record.levelno >= logging.WARNING or os.environ.get("RANK", "0") == "0":
            tqdm.write(self.format(record), file=sys.stdout)
            sys.stdout.flush()


logger = logging.getLogger("rgbd_ssl")
logger.setLevel(logging.INFO)
logger.addHandler(ConsoleHandler())
logger.propagate = False


def format_cell(value: Any) -> str:
    """One line of printable text; floats have three significant digits and None is empty."""
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.3g}"
    return "".join(character for character in " ".join(str(value).split()) if character.isprintable())


def format_table(rows: Mapping[str, Mapping[str, Any]]) -> str:
    """A terminal table of `rows[row_name][column_name]`. Cells are never parsed as markup."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    table = Table("", box=box.MARKDOWN)
    for column in columns:
        table.add_column(Text(format_cell(column)), justify="right")
    for name, row in rows.items():
        table.add_row(*(Text(format_cell(value)) for value in (name, *map(row.get, columns))))
    output = io.StringIO()
    Console(file=output, width=MAX_TABLE_WIDTH, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line for line in output.getvalue().splitlines() if line.strip())


def create_progress_bar(items: Iterable[Any] | None = None, logged: bool = False, **options: Any) -> "tqdm[Any]":
    """Without a terminal the bar is hidden, or with `logged` written every LOG_INTERVAL_S seconds."""
    from tqdm import tqdm

    # `accelerate launch` redirects stderr to a pipe, but not stdout.
    terminal = next((stream for stream in (sys.stderr, sys.stdout) if stream.isatty()), None)
    interval = 0.2 if terminal else LOG_INTERVAL_S
    return tqdm(items, file=terminal, mininterval=interval, disable=not (terminal or logged), **options)
