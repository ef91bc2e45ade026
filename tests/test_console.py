import io
import sys

import pytest

from rgbd_ssl.console import create_progress_bar, format_table, logger


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal


@pytest.mark.parametrize(
    ("terminals", "logged", "expected"),
    [
        ({"stdout", "stderr"}, False, {"stderr"}),
        ({"stdout"}, False, {"stdout"}),  # As under `accelerate launch`.
        (set(), False, set()),
        (set(), True, {"stderr"}),
    ],
)
def test_progress_bar_writes_to_a_terminal(terminals, logged, expected, monkeypatch):
    streams = {name: Stream(name in terminals) for name in ("stdout", "stderr")}
    for name, stream in streams.items():
        monkeypatch.setattr(sys, name, stream)
    assert list(create_progress_bar(range(3), logged=logged)) == [0, 1, 2]
    assert {name for name, stream in streams.items() if "3/3" in stream.getvalue()} == expected


@pytest.mark.parametrize(("rank", "expected"), [("0", "progress\nproblem\n"), ("1", "problem\n")])
def test_only_rank_zero_logs_below_warning(rank, expected, monkeypatch, capsys):
    monkeypatch.setenv("RANK", rank)
    logger.info("progress")
    logger.warning("problem")
    assert capsys.readouterr().out == expected


def test_table_cells_are_literal_text():
    table = format_table({"[red]cup[/red] :smile:": {"IoU": 12.345}, "lid\x1b\n<b>": {"count": 3, "IoU": None}})
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()]
    assert rows[0] == ["", "IoU", "count"]
    assert rows[2:] == [["[red]cup[/red] :smile:", "12.3", ""], ["lid <b>", "", "3"]]
