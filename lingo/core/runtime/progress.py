"""Shows how far training is: a bar on a terminal, and a line now and then elsewhere."""

from __future__ import annotations

import collections
import datetime
import logging
import sys
import time
from typing import TYPE_CHECKING

from lingo.core import progress_bar
from lingo.core.model.metrics import NUM_SAMPLES
from lingo.core.runtime.hooks import Hook, Session

if TYPE_CHECKING:
    import rich.progress

_log = logging.getLogger(__name__)
_SPEED_WINDOW_STEPS = 200


class Progress(Hook):
    """Shows the step, the loss, the examples per second and the time left."""

    def __init__(self, max_steps: int) -> None:
        self._max_steps = max_steps
        self._bar: rich.progress.Progress | None = None
        self._recent: collections.deque[tuple[float, float]] = collections.deque(
            maxlen=_SPEED_WINDOW_STEPS
        )
        self._bar_at = self._line_at = float("-inf")
        self._line_step = 0

    def SessionStarted(self, session: Session) -> None:
        self._line_step = session.step
        self._recent.clear()
        if sys.stderr.isatty() and session.step < self._max_steps:
            label = "step {task.completed:,}/{task.total:,}"
            self._bar = progress_bar.StartBar(label, self._max_steps, session.step)

    def IterationFinished(self, session: Session) -> None:
        now = time.monotonic()
        self._recent.append((now, session.metrics[NUM_SAMPLES]))
        if self._bar and now - self._bar_at >= progress_bar.BAR_SECONDS:
            self._bar_at = now
            figures = self._Figures(session)
            self._bar.update(self._bar.task_ids[0], completed=session.step, figures=figures)
            self._bar.refresh()
        if now - self._line_at >= progress_bar.LINE_SECONDS:
            self._line_at = now
            self._Line(session, logging.DEBUG if self._bar else logging.INFO)

    def SessionFinished(self, session: Session) -> None:
        bar, self._bar = self._bar, None
        if bar:
            bar.stop()
        if self._recent and (bar or session.step > self._line_step):
            self._Line(session, logging.INFO)

    def _Line(self, session: Session, level: int) -> None:
        self._line_step = session.step
        _log.log(level, f"step {session.step:,}/{self._max_steps:,}  {self._Figures(session)}")

    def _Figures(self, session: Session) -> str:
        """Returns the loss as text, with the speed and the time left once those are known."""
        text = f"loss {session.metrics['loss']:.4f}"
        (first, uncounted), (last, _) = self._recent[0], self._recent[-1]
        if last > first:
            speed = (sum(count for _, count in self._recent) - uncounted) / (last - first)
            seconds = (self._max_steps - session.step) * (last - first) / (len(self._recent) - 1)
            left = datetime.timedelta(seconds=round(min(seconds, 1e12)))
            text += f"  {speed:,.0f} examples/s  {left} left"
        return text
