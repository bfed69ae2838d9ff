"""Which task of a multi-task model takes a step. A function of the step, so resuming is exact."""

from __future__ import annotations

import abc

import numpy as np

from lingo.core.base import random_streams
from lingo.core.base.layer import BaseLayer
from lingo.core.params import REQUIRED, NonNegative, ParamsError, Size

__all__ = [
    "ConstantScheduler",
    "RoundRobinScheduler",
    "SequentialScheduler",
    "TaskScheduler",
]


class TaskScheduler(BaseLayer):
    """Picks a task for each step."""

    @property
    @abc.abstractmethod
    def tasks(self) -> list[str]:
        """The names that it may pick."""

    @abc.abstractmethod
    def Sample(self, current_step: int) -> str:
        """The task for this step."""


class ConstantScheduler(TaskScheduler):
    """Draws tasks at random, in fixed proportions."""

    class Params(TaskScheduler.Params):
        task_probs: list[tuple[str, NonNegative]] = REQUIRED
        """`(task, weight)` pairs. The weights need not add up to 1."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        weights = np.array([weight for _, weight in params.task_probs])
        if not 0 < weights.sum() < np.inf:
            raise ParamsError(f"task_probs must have a weight above 0, but is {params.task_probs}.")
        self._probs = weights / weights.sum()
        self._seed = random_streams.HostSeed(self.params.random_seed)

    @property
    def tasks(self) -> list[str]:
        return [name for name, _ in self.params.task_probs]

    def Sample(self, current_step: int) -> str:
        rng = np.random.default_rng([self._seed, current_step])
        return self.tasks[rng.choice(len(self._probs), p=self._probs)]


class RoundRobinScheduler(TaskScheduler):
    """Takes the tasks in turn, in the order of their names."""

    class Params(TaskScheduler.Params):
        tasks: list[str] = REQUIRED
        """The names of the tasks."""

    @property
    def tasks(self) -> list[str]:
        return sorted(self.params.tasks)

    def Sample(self, current_step: int) -> str:
        return self.tasks[current_step % len(self.tasks)]


class SequentialScheduler(TaskScheduler):
    """Takes each task for a number of steps, and then stays with the last."""

    class Params(TaskScheduler.Params):
        name: str = "task_scheduler"
        task_steps: list[tuple[str, Size]] = []
        """`(task, steps)` pairs, in order."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        if not params.task_steps:
            raise ParamsError("task_steps is empty. Give it (task, steps) pairs.")

    @property
    def tasks(self) -> list[str]:
        return [name for name, _ in self.params.task_steps]

    def Sample(self, current_step: int) -> str:
        ends = np.cumsum([steps for _, steps in self.params.task_steps[:-1]])
        return self.tasks[np.count_nonzero(current_step >= ends)]
