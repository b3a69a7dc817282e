"""`kgen records`."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from kgen.cli.terminal import counted, duration, plain, print_table
from kgen.runtime import records as store

records = typer.Typer(help="Lists the tuning records, exports them, or merges exported ones.", rich_markup_mode=None)


@records.callback(invoke_without_command=True)
def _show(context: typer.Context) -> None:
    if context.invoked_subcommand:
        return
    by_device = defaultdict(list)
    for record in store.every_record():
        default = next(iter(record.timed.values()), record.seconds)
        label = record.label or ",".join(f"{axis.upper()}={size}" for axis, size in record.shape.items())
        choice = record.choice + ("" if record.finished else " (unfinished)")
        row = (plain(label), duration(record.seconds), f"{default / record.seconds:.2f}x", plain(choice))
        by_device[plain(record.device)].append(row)
    for device, rows in by_device.items():
        print(device or "An unnamed device")
        print_table(("op", "time", "gain", "choice"), sorted(rows), ("time", "gain"))
        print()
    print(f"{counted(sum(map(len, by_device.values())), 'record')} in {store.folder()}")


@records.command()
def export(file: Annotated[Path, typer.Argument(help=f"A file, or a folder to put {store.EXPORTED} in.")]) -> None:
    """Writes every record into one file. In a folder of KGEN_PATH, records.json is read as it is."""
    path = _file(file)
    print(f"Wrote {counted(store.export(path), 'record')} to {path}")


@records.command()
def merge(files: Annotated[list[Path], typer.Argument(help="Files that `kgen records export` wrote.")]) -> None:
    """Adds exported records to this machine's. Of two for the same place, the better stays."""
    found = [record for file in files for record in store.read_export(_file(file))]
    print(f"Took {store.merge(found)} of {counted(len(found), 'record')}")


def _file(path: Path) -> Path:
    return path / store.EXPORTED if path.is_dir() else path
