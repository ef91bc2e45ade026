"""Reading frames in a thread pool, and handling the unreadable ones."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from rgbd_ssl.console import create_progress_bar, logger
from rgbd_ssl.errors import UnreadableFileError, require

MAX_THREADS = 16
MAX_UNREADABLE_FRACTION = 0.02


def check_unreadable_count(read_count: int, total_count: int, source: str) -> None:
    """Raise if too many frames are unreadable for a score over the rest to be representative."""
    unreadable_count = total_count - read_count
    require(
        unreadable_count <= max(1, MAX_UNREADABLE_FRACTION * total_count),
        f"{unreadable_count} of the {total_count} frames of {source} are unreadable, and scoring allows "
        f"{MAX_UNREADABLE_FRACTION:.0%}. Repair or remove them; rgbd-ssl inspect lists them.",
    )


def _get_thread_count() -> int:
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(MAX_THREADS, core_count or 1)


def read_in_parallel[Result](
    read: Callable[[int], Result], count: int
) -> Generator[Result | UnreadableFileError, None, None]:
    """Yield `read(index)` or its `UnreadableFileError` for `range(count)` in order, with bounded prefetching."""

    def try_read(index: int) -> Result | UnreadableFileError:
        try:
            return read(index)
        except UnreadableFileError as error:
            return UnreadableFileError(str(error))  # Drops the traceback, which references the pixels.

    thread_count = _get_thread_count()
    with ThreadPoolExecutor(thread_count) as pool:
        pending: deque[Future[Result | UnreadableFileError]] = deque()
        for index in create_progress_bar(range(count), unit="frame", leave=False, delay=1):
            prefetch_indices = range(index + len(pending), min(count, index + 4 * thread_count))
            pending.extend(pool.submit(try_read, prefetch_index) for prefetch_index in prefetch_indices)
            yield pending.popleft().result()


@contextmanager
def run_in_threads() -> Iterator[Callable[..., None]]:
    """Yield a function that submits a call to a thread pool with a bounded queue. The calls' exceptions propagate."""
    pending: deque[Future[None]] = deque()

    def submit_call(function: Callable[..., None], *arguments: object) -> None:
        pending.append(pool.submit(function, *arguments))
        if len(pending) > 2 * MAX_THREADS:
            pending.popleft().result()

    with ThreadPoolExecutor(_get_thread_count()) as pool:
        yield submit_call
        for future in pending:
            future.result()


def skip_unreadable[Result](results: Iterator[Result | UnreadableFileError], source: str) -> Iterator[Result]:
    """Log and skip each error in `results`. Raises if no frame of `source` is readable."""
    has_readable = False
    for result in results:
        if isinstance(result, UnreadableFileError):
            logger.warning(f"Skipped a frame. {result}")
        else:
            has_readable = True
            yield result
    if not has_readable:
        raise UnreadableFileError(f"No frame of {source} could be read.")
