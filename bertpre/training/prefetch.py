"""Makes batches on another thread, ahead of the step."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

_AHEAD = 4


@contextlib.contextmanager
def prefetched(make: Callable[[int], Any], first_step: int) -> Iterator[Iterator[Any]]:
    """Yields an endless iterator over `make(first_step)`, `make(first_step + 1)`, ..."""

    def in_order() -> Iterator[Any]:
        ahead: collections.deque[Future[Any]] = collections.deque()
        step = first_step
        while True:
            while len(ahead) <= _AHEAD:
                ahead.append(thread.submit(make, step))
                step += 1
            yield ahead.popleft().result()

    with ThreadPoolExecutor(1) as thread:
        yield in_order()
