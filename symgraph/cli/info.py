"""Show what symgraph finds on this machine."""

import argparse

import symgraph
from symgraph.cli import cache
from symgraph.compile.resources import describe_machine


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no options."""


def run(arguments: argparse.Namespace) -> None:
    facts = {"symgraph": symgraph.__version__, **describe_machine(), "cache": cache.summary()}
    for name, fact in facts.items():
        print(f"{name:14}{fact}")
