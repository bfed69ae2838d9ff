"""Keeps the training loops of synchronous workers in step. With one process it does nothing."""

from __future__ import annotations

import io

import numpy as np

from lingo.core.model.models import BaseModel
from lingo.core.runtime.engines import Engine
from lingo.core.runtime.hooks import Session
from lingo.core.runtime.signals import Interrupted

_GO_ON, _STOP = 0, 1
_SIGNAL = 128  # Plus its number, as in an exit status. The largest vote wins.


class Lockstep:
    """Starts all workers from the chief's state, and lets any of them stop all before a step."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._is_over = False

    def SyncWithChief(
        self, model: BaseModel, state: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Gives the model the chief's values, and returns the chief's `state`.

        Only the chief then needs access to the checkpoints.
        """
        engine = self._engine
        if not engine.has_peers:
            return state
        for variable in (model.NetworkVariables() | model.TrainerVariables()).values():
            local_value = np.asarray(engine.Read(variable))
            variable.assign(
                np.frombuffer(
                    engine.BroadcastFromChief(local_value.tobytes()), local_value.dtype
                ).reshape(local_value.shape)
            )
        archive = io.BytesIO()
        plain = {k: np.asarray(v) for k, v in state.items()}
        plain = {k: v.astype(bytes) if v.dtype == object else v for k, v in plain.items()}
        np.savez(archive, **plain)  # type: ignore[arg-type]
        return dict(
            np.load(io.BytesIO(engine.BroadcastFromChief(archive.getvalue())), allow_pickle=False)
        )

    def ShouldContinue(self, session: Session) -> bool:
        """Whether all workers will take the next step. Raises Interrupted if one had a signal."""
        vote = self._engine.AllReduceMax(_GO_ON)
        self._is_over = vote != _GO_ON
        if vote > _SIGNAL:
            raise Interrupted(vote - _SIGNAL)
        if self._is_over:
            session.RequestStop("another worker has stopped")
        return not self._is_over

    def Leave(self, session: Session) -> None:
        """Tells the other workers that this one is stopping, unless they know already."""
        if not self._is_over:
            error = session.error
            self._engine.AllReduceMax(
                error.exit_status if isinstance(error, Interrupted) else _STOP
            )
