"""The hooks that keep a run's records and checkpoints, and show its progress."""

from __future__ import annotations

import collections
import datetime
import logging
import sys
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from lingo.core import progress_bar
from lingo.core.base.building import JoinNames
from lingo.core.model.metrics import NUM_SAMPLES
from lingo.core.model.train_params import RunParams
from lingo.core.runtime.checkpointer import Checkpointer
from lingo.core.runtime.hooks import Hook, Session

if TYPE_CHECKING:
    import rich.progress


_log = logging.getLogger(__name__)
_SPEED_WINDOW_STEPS = 200


class Summaries(Hook):
    """Writes each step to `metrics.jsonl`, and some to TensorBoard."""

    def __init__(self, params: RunParams) -> None:
        self._interval = params.summary_interval_steps
        self._unshown = False

    def SessionStarted(self, session: Session) -> None:
        last = session.journal.Rewind(session.step) or {}
        session.task_name = last.pop("task", "")
        session.metrics = {name: value for name, value in last.items() if name != "step"}

    def IterationFinished(self, session: Session) -> None:
        task = {"task": session.task_name} if session.task_name else {}
        session.journal.Line(session.step, task | session.metrics)
        self._unshown = True
        if session.step % self._interval == 0 or session.step == 1:
            self._Show(session)

    def SessionFinished(self, session: Session) -> None:
        if self._unshown:
            self._Show(session)

    def _Show(self, session: Session) -> None:
        figures = {JoinNames(session.task_name, k): v for k, v in session.metrics.items()}
        session.journal.Scalars(session.step, figures)
        session.journal.Summaries(session.step, session.summaries)
        self._unshown = False


class Checkpointing(Hook):
    """Saves at the start, at the end, on request, and by steps or by the clock."""

    def __init__(
        self,
        params: RunParams,
        checkpointer: Checkpointer,
        extras: Callable[[], Mapping[str, Any] | None],
    ) -> None:
        """`extras` returns the state to save with the variables, or None to skip the save."""
        self._run = params
        self._checkpointer = checkpointer
        self._extras = extras
        self._saved_step: int | None = None
        self._saved_at = time.monotonic()

    def SessionStarted(self, session: Session) -> None:
        self._saved_step = max(self._checkpointer.folder.Steps(), default=None)
        self._Save(session)

    def IterationFinished(self, session: Session) -> None:
        self._checkpointer.Sync(wait=False)
        if self._run.save_interval_steps:
            is_due = session.step % self._run.save_interval_steps == 0
        else:
            is_due = time.monotonic() - self._saved_at >= self._run.save_interval_seconds
        if is_due or session.save_requested:
            self._Save(session)

    def SessionFinished(self, session: Session) -> None:
        self._Save(session)
        self._checkpointer.Sync()
        if session.best_step is not None:  # The last evaluation may have come after the last save.
            self._checkpointer.folder.MarkBest(session.best_step)

    def _Save(self, session: Session) -> None:
        session.save_requested = False
        if session.step == self._saved_step or (extras := self._extras()) is None:
            return
        self._checkpointer.StartSave(session.step, extras=extras, best_step=session.best_step)
        _log.debug("Saving step %s.", session.step)
        self._saved_step, self._saved_at = session.step, time.monotonic()
        if not self._run.async_checkpointing:
            self._checkpointer.Sync()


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
            decimals = 2 if speed < 10 else 0
            text += f"  {speed:,.{decimals}f} examples/s  {left} left"
        return text
