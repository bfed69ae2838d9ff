"""The hooks that every run has: evaluation with early stopping, records and checkpoints."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lingo.core.base.building import JoinNames
from lingo.core.model.early_stop import EarlyStop, MetricHistoryParams
from lingo.core.model.train_params import RunParams
from lingo.core.params import ParamsError
from lingo.core.runtime.checkpointer import Checkpointer
from lingo.core.runtime.evaluation import Evaler, HeldOutJob
from lingo.core.runtime.hooks import Hook, Session
from lingo.errors import Suggest

_log = logging.getLogger(__name__)


class Evaluation(Hook):
    """Evaluates at regular steps, keeps track of the best, and stops when that is long ago."""

    def __init__(
        self, params: RunParams, jobs: Sequence[HeldOutJob], tick: Callable[[], None]
    ) -> None:
        self._interval = params.eval_interval_steps
        self._tick = tick
        self._early_stop: EarlyStop = (params.early_stop or EarlyStop.Params()).Instantiate()
        self._history = self._early_stop.params.metric_history
        # Decoding is slow, so it waits for the end unless it picks the best checkpoint.
        self._jobs = [j for j in jobs if isinstance(j, Evaler) or j.name == self._history.jobname]
        self._all_jobs = jobs
        self._evaluated_at = 0
        if not IsWatched(params):
            return
        names = [job.name for job in jobs]
        if self._history.jobname not in names:
            raise ParamsError(
                f"train.early_stop.metric_history.jobname is {self._history.jobname!r}, but this "
                f"model has only {', '.join(names) or 'a training set'}."
            )
        if not self._interval:
            raise ParamsError("train.early_stop needs evaluations: set train.eval_interval_steps.")

    def SessionStarted(self, session: Session) -> None:
        for job in self._all_jobs:
            job.Rewind(session.step)
        # A signal may have cut this step's evaluation short.
        self.IterationFinished(session)

    def IterationFinished(self, session: Session) -> None:
        step = session.step
        if self._interval and step % self._interval == 0 and step > self._evaluated_at:
            results = {
                job.name: job.Run(whole=False, tick=self._tick)
                for job in self._jobs
                if job.HasStarted(step)
            }
            self._evaluated_at = step
            figures = results.get(self._history.jobname)
            if figures and self._early_stop.Update(step, self._Watched(figures)):
                session.RequestSave()
        session.best_step = self._early_stop.best_step
        if self._early_stop.ShouldStop(self._evaluated_at):
            what = f"{self._history.jobname} {self._history.metric}"
            session.RequestStop(f"{what} has not improved since step {session.best_step:,}")

    def _Watched(self, figures: Mapping[str, float]) -> float:
        name = self._history.metric
        if name in figures:
            return figures[name]
        losses = [value for key, value in figures.items() if key.rpartition("/")[2] == "loss"]
        if name == MetricHistoryParams().metric and losses:
            return sum(losses)
        raise ParamsError(
            f"train.early_stop.metric_history.metric is {name!r}, but {self._history.jobname} "
            f"has {', '.join(figures)}.{Suggest(name, figures)}"
        )

    def GetState(self) -> Mapping[str, Any]:
        state: dict[str, Any] = {"evaluated_at": self._evaluated_at}
        if self._early_stop.best_step is not None:
            state[self._Key("best_step")] = self._early_stop.best_step
            state[self._Key("best_value")] = self._early_stop.best_value
        return state

    def SetState(self, state: Mapping[str, Any]) -> None:
        self._evaluated_at = int(state.get("evaluated_at", 0))
        best_step = state.get(self._Key("best_step"))
        self._early_stop.best_step = None if best_step is None else int(best_step)
        self._early_stop.best_value = float(state.get(self._Key("best_value"), 0))

    def _Key(self, name: str) -> str:
        """Names the metric, so that a run resumed with another does not compare the two."""
        return JoinNames(self._history.jobname, self._history.metric, name)


def IsWatched(params: RunParams) -> bool:
    """Whether the user has asked for early stopping, or chosen the metric of the best."""
    p = params.early_stop
    return p is not None and (p.window > 0 or p.metric_history != MetricHistoryParams())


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
        self._unshown = False


class Checkpointing(Hook):
    """Saves at the start, at the end, on request, and by steps or by the clock."""

    def __init__(
        self,
        params: RunParams,
        checkpointer: Checkpointer,
        extras: Callable[[], Mapping[str, Any] | None],
    ) -> None:
        """`extras` gives the state to save beside the variables, or None if none may be saved."""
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

    def _Save(self, session: Session) -> None:
        session.save_requested = False
        if session.step == self._saved_step or (extras := self._extras()) is None:
            return
        self._checkpointer.StartSave(session.step, extras=extras, best_step=session.best_step)
        _log.debug("Saving step %s.", session.step)
        self._saved_step, self._saved_at = session.step, time.monotonic()
        if not self._run.async_checkpointing:
            self._checkpointer.Sync()
