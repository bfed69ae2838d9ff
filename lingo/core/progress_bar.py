"""Shows that long work goes on: a bar on a terminal, and a line now and then elsewhere."""

from __future__ import annotations

import itertools
import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import rich.progress

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

QUIET_SECONDS = 2.0
"""Work that ends sooner shows nothing."""
BAR_SECONDS = 0.25
LINE_SECONDS = 10.0


def Track(
    items: Iterable[_T], activity: str, total: int | None = None, each: int = 1
) -> Iterator[_T]:
    """Yields the items, and shows how many are done, as in `Checking pictures: 10 of 70`.

    An item that is a batch counts as `each`.
    """
    bar, due = None, time.monotonic() + QUIET_SECONDS
    try:
        for done, item in zip(itertools.count(0, each), items):
            if (now := time.monotonic()) >= due:
                count = f"{done:,} of {total:,}" if total else f"{done:,} so far"
                if sys.stderr.isatty():
                    bar = bar or StartBar(activity, total)
                    bar.update(bar.task_ids[0], completed=done, figures=count, refresh=True)
                else:
                    _log.info("%s: %s.", activity, count)
                due = now + (BAR_SECONDS if bar else LINE_SECONDS)
            yield item
    finally:
        if bar:
            bar.stop()


def StartBar(label: str, total: int | None, completed: int = 0) -> rich.progress.Progress:
    """A bar on standard error, with one task whose field `figures` stands to its right."""
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    console.width -= 3  # Or the terminal's echo of Ctrl-C would wrap, and strand the bar above it.
    bar = rich.progress.Progress(
        label,
        rich.progress.BarColumn(bar_width=None),
        "{task.fields[figures]}",
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    )
    bar.add_task("", total=total, completed=completed, figures="")
    bar.start()
    return bar
