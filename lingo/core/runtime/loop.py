"""The training loop. All that it does besides taking steps, it does through hooks."""

from __future__ import annotations

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core.base.building import JoinNames
from lingo.core.data import remote
from lingo.core.devices import peers
from lingo.core.model.models import BaseModel
from lingo.core.model.training import DIVERGED
from lingo.core.params import ParamsError
from lingo.core.runtime import (
    checkpointer,
    divergence,
    engines,
    lockstep,
    selection,
    standard_hooks,
    tf_errors,
    warm_start,
)
from lingo.core.runtime.analysis import Analysis
from lingo.core.runtime.engines.base import NETWORK_ERRORS, StepResult
from lingo.core.runtime.evaluation import HeldOutJob
from lingo.core.runtime.hooks import Hook, Session
from lingo.core.runtime.journal import Journal
from lingo.core.runtime.signals import Interrupted, StopSignals
from lingo.core.runtime.standard_hooks import Progress
from lingo.errors import DataError, RunError

_log = logging.getLogger(__name__)

transient_tf_errors = NETWORK_ERRORS
"""The errors after which a step is tried again."""

_RETRY_SECONDS = (0.5, 2.0, 8.0)
_INPUT, _HOOKS = "lingo/input", "lingo/hooks"


class Trainer:
    """Trains a model in a run's folder, resuming from its newest checkpoint if it has one."""

    def __init__(
        self,
        model: BaseModel,
        logdir: Path,
        jobs: Sequence[HeldOutJob] = (),
        *,
        start_from: Path | None = None,
        pause_at: int | None = None,
        show_progress: bool = True,
        peer_timeout: float = peers.DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        """Restores the model and traces its step.

        With `start_from`, it passes over the run's checkpoints and starts anew from that one.
        With `pause_at` it stops at that step, as a part of a run of `train.max_steps`.
        A worker that is not the chief has only the user's hooks, and `logdir` is for their files.
        """
        p = model.run_params
        self._model = model
        self._logdir = logdir
        self._pause_at = pause_at
        self._peer_timeout = peer_timeout
        self._engine = engines.Of(model)
        self._lockstep = lockstep.Lockstep(self._engine)
        self._signals = StopSignals()
        self._checkpointer = checkpointer.Checkpointer(logdir / "train", model)
        self._inputs = {key: model.GetTask(key).input_generator for key in model.task_names}
        self._positions: dict[str, int] = {}
        self._is_between_steps = True
        self._furthest_failure, self._retries = -1, 0
        hooks = [_BuildHook(params) for params in p.hooks]
        if self._engine.is_chief:
            hooks += [
                standard_hooks.Summaries(p),
                selection.Evaluation(model, jobs, self._signals.RaiseIfReceived),
                standard_hooks.Checkpointing(p, self._checkpointer, self._SavedState),
                *([Progress(p.max_steps)] if show_progress else []),
            ]
        self._hooks = _NameHooks(hooks)
        self._engine.Prepare(model)
        self.resumed_from = self._Restore(start_from)
        self.start_step = int(model.global_step.numpy())
        self.analysis = Analysis()
        with self.analysis.Watching():
            self._steps = {key: self._engine.Trace(model.GetTask(key)) for key in model.task_names}

    def Run(self, on_first_step: Callable[[], object] | None = None) -> Session:
        """Trains to the end, or to a signal: then `error` of the result is `Interrupted`.

        `on_first_step` is called once a step has been taken, before anything of it is stored.
        """
        self._on_first_step = on_first_step
        journal = Journal(self._logdir / "train")
        session = Session(self._model, self._logdir, journal, step=self.start_step)
        session.is_chief = self._engine.is_chief
        with contextlib.ExitStack() as cleanup, self._signals.Deferred():
            cleanup.callback(journal.Close)
            for hook in self._hooks.values():
                hook.GraphCreated(session)
            while True:
                try:
                    with self._engine.Running():
                        self._RunSession(session)
                    self._signals.RaiseIfReceived()  # One that came during the last save.
                    break
                except Interrupted as stop:
                    session.error = stop
                    break
                except transient_tf_errors as error:
                    self._Recover(session, error)
            self._lockstep.Leave(session)
        return session

    def _RunSession(self, session: Session) -> None:
        """Runs from `SessionStarted` to `SessionFinished`, which hooks get even if one fails."""
        session.step = int(self._model.global_step.numpy())
        session.error = session.stop_reason = None
        with contextlib.ExitStack() as cleanup:
            for generator in self._inputs.values():
                cleanup.callback(generator.Close)
            started: list[Hook] = []
            try:
                for hook in self._hooks.values():
                    started.append(hook)
                    hook.SessionStarted(session)
                while not self._ShouldStop(session):
                    self._Iterate(session)
            except BaseException as error:
                session.error = error
                raise
            finally:
                for hook in reversed(started):
                    cleanup.callback(hook.SessionFinished, session)

    def _ShouldStop(self, session: Session) -> bool:
        if session.step >= self._model.run_params.max_steps:
            session.RequestStop("train.max_steps is reached")
        elif self._pause_at is not None and session.step >= self._pause_at:
            session.RequestStop(selection.PAUSED)
        if session.stop_reason or self._signals.received:
            self._engine.WaitForSteps()
        self._signals.RaiseIfReceived()
        return session.stop_reason is not None

    def _Iterate(self, session: Session) -> None:
        """Takes one step on a sampled task, with the hooks before and after it."""
        key = session.task_name = self._model.SampleTaskName(session.step)
        for hook in self._hooks.values():
            hook.IterationStarted(session)
        if session.stop_reason or not self._lockstep.ShouldContinue(session):
            return
        try:
            with self._inputs[key].ExplainingErrors():
                metrics, summaries = self._Step(key)
        except tf.errors.OutOfRangeError:
            self._is_between_steps = True  # A step reads its batch before it changes anything.
            if not session.step:
                raise DataError(
                    f"{self._inputs[key].path} has too little data for a step."
                ) from None
            session.RequestStop("the training data has ended")
            return
        if metrics.pop(DIVERGED):
            raise self._Divergence(key, session.step)
        if self._on_first_step:
            self._on_first_step()
            self._on_first_step = None
        self._positions[key] = self._inputs[key].position
        session.step += 1
        session.metrics, session.summaries = metrics, summaries
        self._is_between_steps = True
        # The step will be saved even if a hook fails, so the others must not miss it.
        with contextlib.ExitStack() as calls:
            for hook in reversed(self._hooks.values()):
                calls.callback(hook.IterationFinished, session)

    def _Step(self, key: str) -> StepResult:
        """Takes a task's step. If an input job has started again, it connects anew first."""
        while True:
            self._is_between_steps = False
            try:
                return self._steps[key]()
            except tf.errors.NotFoundError as error:
                if not remote.IsRestart(error):
                    raise
            self._is_between_steps = True  # A step reads its batch before it changes anything.
            _log.warning("An input job has started again, so the trainer connects anew.")
            # All close first, since the new service gives out the old readers' numbers again.
            for generator in self._inputs.values():
                generator.Close()
            peers.InputJobs(self._engine.cluster.input_addresses, self._peer_timeout).Await()
            for name, generator in self._inputs.items():
                generator.Seek(self._positions[name])

    def _Divergence(self, key: str, step: int) -> RunError:
        """Returns the error for a diverged step, which it replays to find the cause."""
        if not self._engine.is_chief:
            return RunError(f"Training has diverged at step {step + 1}. Worker 0 says why.")
        cause = "the layer is not known, because such a distributed step cannot be replayed"
        if self._engine.can_replay and not self._engine.cluster.input_addresses:
            self._inputs[key].Seek(self._positions[key])
            cause = divergence.Diagnose(self._model.GetTask(key))
        self._checkpointer.Sync()
        folder = self._checkpointer.folder
        last_good = folder.Prefix(folder.Steps()[-1])
        return RunError(
            f"Training has diverged at step {step + 1}: {cause}.\n"
            f"That step was not applied. The last good checkpoint is {last_good}.\n"
            "Mend the cause, lower train.learning_rate or set train.clip_gradient_norm_to_value, "
            "and run again to go on from it."
        )

    def _Recover(self, session: Session, error: tf.errors.OpError) -> None:
        """Goes back to the newest checkpoint, since a step that failed may be half applied."""
        reason = tf_errors.Reason(error)
        if session.step > self._furthest_failure:  # Only progress earns more tries.
            self._furthest_failure, self._retries = session.step, 0
        if self._retries == len(_RETRY_SECONDS):
            raise RunError(f"Step {session.step + 1} failed again and again: {reason}")
        seconds = _RETRY_SECONDS[self._retries]
        self._retries += 1
        _log.warning("%s\nTrying again from the last checkpoint in %g s.", reason, seconds)
        time.sleep(seconds)
        self._Restore()

    # The state that a checkpoint holds besides the variables.

    def _SavedState(self) -> dict[str, Any] | None:
        """Returns the inputs' positions and the hooks' state, or None in the middle of a step."""
        if not self._is_between_steps:
            return None
        state = {_PositionKey(key): position for key, position in self._positions.items()}
        for name, hook in self._hooks.items():
            state |= {f"{_HOOKS}/{name}/{k}": value for k, value in hook.GetState().items()}
        return {name: np.array(value) for name, value in state.items()}

    def _Restore(self, start_from: Path | None = None) -> Path | None:
        """Restores the variables, hooks and inputs. Returns the run's checkpoint, if it has one."""
        model = self._model
        prefix, state = self._Load(start_from) if self._engine.is_chief else (None, {})
        state = self._lockstep.SyncWithChief(model, state)
        self._SetHookStates(state)
        for key, generator in self._inputs.items():
            has_position = generator.is_seekable and _PositionKey(key) in state
            if model.global_step.numpy() and not has_position:
                lacking = "The checkpoint" if generator.is_seekable else type(generator).__name__
                _log.warning("%s has no input position, so the input starts over.", lacking)
            self._positions[key] = int(state.get(_PositionKey(key), 0))
            if model.global_step.numpy() < model.run_params.max_steps:
                model.GetTask(key).PrepareInput(generator)
            generator.Seek(self._positions[key])
        self._is_between_steps = True
        return prefix

    def _Load(self, start_from: Path | None) -> tuple[Path | None, dict[str, np.ndarray]]:
        """Sets the variables. Returns the run's checkpoint, if any, and the state beside them."""
        model = self._model
        newest = None if start_from else self._checkpointer.folder.ReadNewest(set_aside=True)
        if not newest:
            tensors = warm_start.WarmStart(model, start_from)
            return None, {k: tensors[k] for k in tensors if k.startswith(_INPUT)}
        prefix, tensors = newest
        checkpointer.CheckCompatible(model, prefix, tensors)
        if unexpected := warm_start.UnexpectedWeights(model, tensors):
            raise checkpointer.CheckpointMismatchError(
                f"{prefix} does not fit the model:\n  {unexpected[0]} is not in the model"
            )
        checkpointer.Assign(checkpointer.Restorable(model, tensors), *newest)
        return prefix, {k: tensors[k] for k in tensors if k.startswith((_INPUT, _HOOKS))}

    def _SetHookStates(self, tensors: Mapping[str, np.ndarray]) -> None:
        for name, hook in self._hooks.items():
            start = f"{_HOOKS}/{name}/"
            hook.SetState(
                {k[len(start) :]: v[()] for k, v in tensors.items() if k.startswith(start)}
            )


def _PositionKey(task_name: str) -> str:
    return JoinNames(_INPUT, task_name, "position")


def _BuildHook(params: Any) -> Hook:
    if not issubclass(params.cls, Hook):
        raise ParamsError(f"train.hooks has a {params.cls.__name__}, which is not a hooks.Hook.")
    hook: Hook = params.Instantiate()
    return hook


def _NameHooks(hooks: Sequence[Hook]) -> dict[str, Hook]:
    """Names each hook after its class, so that adding another kind renames none."""
    named: dict[str, Hook] = {}
    for hook in hooks:
        names = (type(hook).__name__ + (f"_{n}" if n else "") for n in itertools.count())
        named[next(name for name in names if name not in named)] = hook
    return named
