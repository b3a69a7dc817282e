"""What the commands print. Users' text is never read as markup."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

_PIPED_WIDTH = 260
_LONGEST_NAME = 48


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], numeric: Sequence[str] = ()) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(heading, justify="right" if heading in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else _PIPED_WIDTH).print(
        table
    )


@contextmanager
def progress(logged: bool = True) -> Iterator[Callable[[str, int, int], None]]:
    """Gives a function of a stage, the steps done and their total.

    On a terminal it draws a bar. Elsewhere it prints a line now and then, if `logged`.
    """
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _log if logged else lambda *_: None
        return
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    # Drawn only when told, since a drawing thread would disturb timings.
    with Progress(
        *columns, console=console, transient=True, auto_refresh=False, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        task = bar.add_task("Starting", total=None)
        yield lambda stage, done, total: bar.update(task, description=stage, completed=done, total=total, refresh=True)


def _log(stage: str, done: int, total: int) -> None:
    parts = 5 if total >= 40 else 1
    if done * parts // total > (done - 1) * parts // total:
        print(f"{stage}: {done} of {total}", file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    unit, factor = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * factor:.2f} {unit}"


def size(count: int) -> str:
    unit, factor = ("GiB", 2**30) if count >= 2**30 else ("MiB", 2**20) if count >= 2**20 else ("KiB", 2**10)
    return f"{count / factor:.1f} {unit}"


def plain(text: str) -> str:
    """Text from a file, with nothing in it that a terminal would act on."""
    return text if text.isprintable() else ascii(text)


def shortened(text: str) -> str:
    """A name from a file, for a table. Its end says the most."""
    shown = plain(text)
    return shown if len(shown) <= _LONGEST_NAME else f"...{shown[3 - _LONGEST_NAME :]}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
