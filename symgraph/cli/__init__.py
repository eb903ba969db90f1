"""The `symgraph` command. Each subcommand is a module here, with `configure(parser)` and `run(arguments)`."""

import argparse
from collections.abc import Sequence
from importlib import import_module

COMMANDS = {
    "cache": "show or clear the cache of compiled code",
    "info": "show the processor, threads, providers and cache",
    "tsne": "make a t-SNE map of a table",
    "run": "run a program that was written for Theano",
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="symgraph", description="A symbolic autodiff compiler.")
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        module = import_module(f"{__name__}.{name}")
        subparser = subcommands.add_parser(name, help=summary, description=module.__doc__)
        module.configure(subparser)
        subparser.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    arguments.run(arguments)
