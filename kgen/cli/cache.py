"""`kgen cache`."""

import math
from typing import Annotated

import typer

from kgen.cli.terminal import counted, print_table, size
from kgen.errors import TargetError
from kgen.toolchain import upkeep
from kgen.toolchain.cache import cache_folder

cache = typer.Typer(help="Shows what the cache holds, or clears it.", rich_markup_mode=None)

_PARTS = {
    "kernels": "compiled kernels",
    "probes": "GPU kernels that passed their check",
    "cublaslt": "cuBLASLt's algorithms",
    "work": "compiles under way or abandoned",
}


@cache.callback(invoke_without_command=True)
def _show(context: typer.Context) -> None:
    if context.invoked_subcommand:
        return
    root, limit = cache_folder(), upkeep.size_limit()
    parts = {what: upkeep.items(root, name) for name, what in _PARTS.items()}
    parts[_PARTS["work"]] = [item for item in parts[_PARTS["work"]] if item.path.suffix != ".lock"]
    limited = sum(item.size for found in parts.values() for item in found)
    parts["tuning records (outside the limit)"] = _records()
    rows = [(what, len(found), size(sum(item.size for item in found))) for what, found in parts.items() if found]
    print(f"{root}: {size(limited)} of {size(limit)}")
    if rows:
        print_table(("holds", "count", "size"), rows, ("count", "size"))


@cache.command()
def clear(records: Annotated[bool, typer.Option("--records", help="Remove the tuning records too.")] = False) -> None:
    """Removes all that kgen can make again by itself."""
    root = cache_folder()
    freed = upkeep.trim(root, 0, -math.inf)
    if records:
        freed += sum(item.size for item in _records() if upkeep.remove(root, item.path))
    if (upkeep.items(root, "kernels") and not freed) or (records and _records()):
        raise TargetError(f"cannot remove the files in {root}. Is it read-only, or another user's?")
    kept = f", and kept {counted(len(_records()), 'tuning record')} (--records removes them)" if _records() else ""
    print(f"Freed {size(freed)} in {root}{kept}")


def _records() -> list[upkeep.Item]:
    return upkeep.items(cache_folder(), upkeep.RECORDS)
