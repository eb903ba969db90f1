"""What a user sees of a fit while it runs: progress bars, and callbacks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from symgraph.manifold.descent import CHECK_EVERY, Descent
from symgraph.manifold.neighbors import Neighbors


class Progress:
    def __init__(self, verbose: int, callbacks: Any, every: int) -> None:
        self.verbose, self.every = verbose, every
        self.callbacks = [callbacks] if callable(callbacks) else list(callbacks or ())
        if wrong := [callback for callback in self.callbacks if not callable(callback)]:
            raise TypeError(f"callbacks must be callable, and {wrong[0]!r} is not")

    def searching(self, blocks: Iterable[Neighbors], size: int) -> Iterator[Neighbors]:
        with self._bar("neighbours", size, "row") as bar:
            for block in blocks:
                yield block
                if bar is not None:
                    bar.update(len(block.rows))

    @contextmanager
    def descending(self, descent: Descent, steps: int) -> Iterator[Callable[[int], bool]]:
        """Gives the function to call after each step, which says whether to stop."""

        def watch(done: int) -> bool:
            if bar is not None:
                if done % CHECK_EVERY == 0:
                    bar.set_postfix(KL=f"{descent.divergence():.3f}", refresh=False)
                bar.update()
            if not self.callbacks or done % self.every:
                return False
            divergence = descent.divergence()
            stops = [callback(done, divergence, descent.points.get_value()) for callback in self.callbacks]
            return any(stops)

        with self._bar("t-SNE", steps, "step") as bar:
            yield watch

    @contextmanager
    def _bar(self, description: str, total: int, unit: str) -> Iterator[Any]:
        if not self.verbose:
            yield None
            return
        from tqdm import tqdm

        with tqdm(desc=description, total=total, unit=unit) as bar:
            yield bar
