"""Show what symgraph finds on this machine."""

import argparse

import symgraph


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no options."""


def run(arguments: argparse.Namespace) -> None:
    print(f"symgraph {symgraph.__version__}")
