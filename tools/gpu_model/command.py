"""The command line of tools/emulate-gpu."""

import argparse
import dataclasses
import json
import os
import subprocess
import sys

from .build import PACKAGE, cache_folder, library_folder
from .settings import ARCHITECTURES, DELIVERIES, FUTURE, ORDERS, SETTINGS_VARIABLE, SUMS, Settings


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="emulate-gpu",
        description="Runs a command with a CPU model of the GPU behind the CUDA driver interface.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--arch", choices=ARCHITECTURES | FUTURE, help="the architecture to report")
    parser.add_argument("--order", choices=ORDERS, help="the order in which blocks and warps run")
    parser.add_argument("--delivery", choices=DELIVERIES, help="when asynchronous copies take effect")
    parser.add_argument("--sums", choices=SUMS, help="how tensor cores add floats")
    parser.add_argument("--devices", type=int, help="the number of devices")
    parser.add_argument("--sm-count", type=int, help="the number of multiprocessors to report")
    parser.add_argument("--memory", type=int, help="the bytes of memory on each device")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND...")
    parser.set_defaults(**dataclasses.asdict(Settings()))
    return parser


def main() -> None:
    parser = _parser()
    options = vars(parser.parse_args())
    command = options.pop("command")
    if command[:1] == ["--"]:
        del command[0]
    if not command:
        parser.error("give a command to run")
    try:
        Settings(**options)
    except ValueError as error:
        parser.error(str(error))
    try:
        search_path = [str(library_folder()), os.environ.get("LD_LIBRARY_PATH")]
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"emulate-gpu: cannot build the model, which needs GCC and a cache folder: {error}")
    environment = os.environ | {
        "KGEN_GPU_MODEL": "1",
        "KGEN_GPU_MODEL_CACHE": str(cache_folder()),
        "KGEN_GPU_MODEL_PATH": str(PACKAGE.parent),
        SETTINGS_VARIABLE: json.dumps(options),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, search_path)),
    }
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        print(f"emulate-gpu: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)
