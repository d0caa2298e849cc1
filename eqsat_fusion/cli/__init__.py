"""The `eqsat-fusion` command: one module a subcommand."""

import argparse
import importlib.metadata
import io
import os
import sys
from collections.abc import Sequence
from typing import Any

from eqsat_fusion.errors import Error

COMMANDS: tuple[str, ...] = (
    "optimize",
    "simulate",
    "layers",
    "compile",
    "run",
    "extract",
    "sweep",
    "rules",
)


class _Version(argparse.Action):
    """Reads the installed metadata only when asked; argparse's own action needs it beforehand."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(importlib.metadata.version(parser.prog))
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 done, 1 a failed check, 2 bad input."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(
        prog="eqsat-fusion", description="Fuse tensor programs by equality saturation."
    )
    parser.add_argument(
        "--version",
        action=_Version,
        nargs=0,
        default=argparse.SUPPRESS,
        help="show the version and exit",
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        importlib.import_module(f"{__name__}.{command}").register(subparsers)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except Error as error:
        print(f"eqsat-fusion: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("eqsat-fusion: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader left (`| head`); keep the interpreter from complaining as it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
