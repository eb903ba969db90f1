"""Calling scikit-learn, which uses OpenMP, without a hang in a forked child."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def on_a_new_thread(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run each call on a thread that ends with it.

    GNU OpenMP keeps a team of workers for each thread that has used it. A forked child inherits the record
    of the team without the workers, and waits for them for ever. A new thread has no such record, and leaves
    none behind.
    """

    @wraps(function)
    def call(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(function, *arguments, **named).result()

    return call
