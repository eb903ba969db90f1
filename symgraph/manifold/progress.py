"""What a user sees of a fit while it runs: a progress bar, and callbacks."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any, Self

from symgraph.manifold.descent import CHECK_EVERY, Descent
from symgraph.manifold.neighbors import Neighbors

_FORMAT = "t-SNE {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
_RECENT = 300  # steps, whose pace is that of the rest
_FIRST_SLOWDOWN = 3  # how much slower the first steps may be, while the map forms and no result is reused


class Progress:
    """One bar for the whole fit. It counts seconds: those that have passed, out of those expected."""

    def __init__(self, verbose: int, callbacks: Any, every: int, steps: int, step_seconds: float) -> None:
        """`step_seconds` is a guess, which serves until steps have been timed."""
        self.verbose, self.every, self.steps, self.step_seconds = verbose, every, steps, step_seconds
        self.callbacks = [callbacks] if callable(callbacks) else list(callbacks or ())
        if wrong := [callback for callback in self.callbacks if not callable(callback)]:
            raise TypeError(f"callbacks must be callable, and {wrong[0]!r} is not")
        self._bar: Any = None

    def __enter__(self) -> Self:
        if self.verbose:
            from tqdm import tqdm

            self._start = perf_counter()
            self._bar = tqdm(bar_format=_FORMAT, total=1, smoothing=0, miniters=0, postfix="preparing")
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._bar is not None:
            if error is None:
                self._bar.total = self._bar.n  # also if the descent stopped early
            self._bar.close()

    def searching(self, blocks: Iterable[Neighbors], size: int) -> Iterator[Neighbors]:
        done, first = 0, None  # the first block waits for the compiler and the index, so it tells no pace
        for block in blocks:
            done += len(block.rows)
            if first is None:
                first = done, perf_counter()
            else:
                left = (size - done) * (perf_counter() - first[1]) / (done - first[0])
                self._show(left + self.steps * self.step_seconds, f"neighbours {done:,}/{size:,}")
            yield block

    def watching(self, descent: Descent) -> Callable[[int], bool]:
        """The function to call after each step, which says whether to stop."""
        times: deque[float] = deque([perf_counter()], maxlen=_RECENT + 1)
        note = ""

        def watch(done: int) -> bool:
            nonlocal note
            if self._bar is not None:
                times.append(perf_counter())
                if done % CHECK_EVERY == 0:
                    note = f", KL {descent.divergence():.3f}"
                self._show((self.steps - done) * self._pace(times), f"step {done}/{self.steps}{note}")
            if not self.callbacks or done % self.every:
                return False
            divergence = descent.divergence()
            stops = [callback(done, divergence, descent.embedding()) for callback in self.callbacks]
            return any(stops)

        return watch

    def _pace(self, times: deque[float]) -> float:
        """The seconds of a step. Until enough have run, the guess makes up the rest, if it is plausible."""
        count = len(times) - 1
        mean = (times[-1] - times[0]) / count
        guess = min(max(self.step_seconds, mean / _FIRST_SLOWDOWN), mean)
        return (mean * count + guess * (_RECENT - count)) / _RECENT

    def _show(self, seconds_left: float, phase: str) -> None:
        if self._bar is not None:
            elapsed = perf_counter() - self._start
            self._bar.total = elapsed + seconds_left
            self._bar.set_postfix_str(phase, refresh=False)
            self._bar.update(elapsed - self._bar.n)
