"""The command line: one subcommand for each module beside this one."""

import argparse
import sys
from collections.abc import Sequence

import aioloader
from aioloader.cli import demo, doctor, index, peek, profile, serve

_COMMANDS = {"demo": demo, "doctor": doctor, "index": index, "peek": peek, "profile": profile, "serve": serve}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="aioloader", description=aioloader.__doc__)
    parser.add_argument("--version", action="version", version=f"aioloader {aioloader.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(argv)
    try:
        status: int = _COMMANDS[arguments.command].run(arguments)
    except (aioloader.LoaderError, ValueError, ImportError) as error:
        print(f"aioloader {arguments.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
