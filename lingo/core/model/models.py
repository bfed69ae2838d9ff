"""Models: the root of an experiment's tree, which holds its tasks, cluster and input."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from lingo.core import params as hyperparams
from lingo.core.base.layer import BaseLayer, Weight
from lingo.core.data.generators import BaseInputGenerator
from lingo.core.devices.cluster import Cluster
from lingo.core.model import train_params
from lingo.core.model.averages import WeightAverages
from lingo.core.model.optimizer.base import UnusedName
from lingo.core.model.task import BaseTask
from lingo.core.model.task_scheduler import ConstantScheduler, TaskScheduler
from lingo.core.model.train_params import RunParams
from lingo.core.params import REQUIRED, ParamsError


class BaseModel(BaseLayer):
    """What the trainer runs: tasks that share a step, and perhaps some layers."""

    class Params(BaseLayer.Params):
        cluster: Cluster.Params = Cluster.Params()
        """Where the model runs."""
        model: str | None = ""
        """The registered name that these params came from. The registry sets it."""

        _build: Callable[..., Any] | None = None  # GetParams puts it here, and copies share it.

        def Instantiate(self, **kwargs: Any) -> Any:
            return self._build(self, **kwargs) if self._build else super().Instantiate(**kwargs)

    _SCOPES_CHILDREN = False

    @property
    @abc.abstractmethod
    def task_names(self) -> list[str]:
        """The keys of the tasks. A model of one task calls it ""."""

    @property
    @abc.abstractmethod
    def run_params(self) -> RunParams:
        """The settings of the run as a whole."""

    @abc.abstractmethod
    def GetTask(self, task_name: str | None = None) -> BaseTask:
        """The task with this key."""

    @abc.abstractmethod
    def SampleTaskName(self, step: int) -> str:
        """The key of the task that takes this step."""

    @staticmethod
    @abc.abstractmethod
    def InputsOf(input_params: Any) -> dict[str, BaseInputGenerator.Params]:
        """Maps each task's name to its input params, given the params of one data set."""

    def SampleTask(self, global_step: int) -> BaseTask:
        return self.GetTask(self.SampleTaskName(global_step))

    @property
    def tasks(self) -> list[BaseTask]:
        return [self.GetTask(name) for name in self.task_names]

    @property
    def global_step(self) -> tf.Variable:
        return self.tasks[0].global_step

    @property
    def ema(self) -> WeightAverages | None:
        """The moving averages of the weights, if `train.ema_decay` is set."""
        return self.tasks[0].ema

    def NetworkVariables(self) -> dict[str, tf.Variable]:
        """The weights and their moving averages, under their checkpoint names."""
        weights = {weight.name: weight.variable for weight in self.Weights()}
        return weights | (self.ema.state if self.ema else {})

    def FrozenWeights(self) -> list[Weight]:
        """Returns the trainable weights that no learner trains."""
        trained = {weight.name for task in self.tasks for weight in task.training.weights}
        return [w for w in self.Weights() if w.variable.trainable and w.name not in trained]

    def PrepareTraining(self) -> None:
        """Makes the optimisers' state."""
        for task in self.tasks:
            task.training.Prepare()

    def TrainerVariables(self) -> dict[str, tf.Variable]:
        """The step and the optimisers' state, under their checkpoint names."""
        state = {"global_step": self.global_step}
        for task in self.tasks:
            for name, variable in task.training.state.items():
                state[UnusedName(name, state)] = variable
        return state

    def ConstructFPropBPropGraph(self) -> None:
        """Builds each task's `loss`, `eval_metrics` and `train_op`. Eagerly, it takes the steps."""
        for task in self.tasks:
            task.TrainStep()

    def ConstructFPropGraph(self) -> None:
        """Builds each task's `loss` and `eval_metrics`."""
        for task in self.tasks:
            task.FPropDefaultTheta()


class SingleTaskModel(BaseModel):
    """A model of one task. `p.train` is another spelling of `p.task.train`."""

    class Params(BaseModel.Params):
        task: BaseTask.Params = REQUIRED
        """The task."""
        input: BaseInputGenerator.Params | None = None
        """The task's input. In text, `task.input.*` is another spelling of `input.*`."""

        _ALIASES = {"train": "task.train", "task.input": "input"}

        def __init__(self, task_params: BaseTask.Params | None = None, /, **settings: Any) -> None:
            super().__init__()
            self.Set(**{"task": task_params, **settings})

        @property
        def train(self) -> train_params.TrainParams:
            return self.task.train

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        if p.input is not None and p.task.input is not None and p.input != p.task.input:
            raise ParamsError("input and task.input are both set, and differ. Set only input.")
        self.CreateChild("_task", p.task.Copy().Set(input=p.input or p.task.input))

    @property
    def task_names(self) -> list[str]:
        return [""]

    @property
    def run_params(self) -> RunParams:
        return self.GetTask().params.train

    def GetTask(self, task_name: str | None = None) -> BaseTask:
        if task_name:
            raise ParamsError(f"A SingleTaskModel has no task {task_name!r}. Call GetTask().")
        task: BaseTask = self._task
        return task

    def SampleTaskName(self, step: int) -> str:
        return ""

    @staticmethod
    def InputsOf(input_params: Any) -> dict[str, BaseInputGenerator.Params]:
        return {"": input_params}


class MultiTaskModel(BaseModel):
    """Several tasks, of which one takes each step.

    The groups `task_params`, `task_probs` and `input` have a field for each task, which
    `Define` adds.
    """

    class Params(BaseModel.Params):
        task_params: hyperparams.Params = hyperparams.Params()
        """Each task."""
        task_probs: hyperparams.Params = hyperparams.Params()
        """How often each task is drawn, in proportion to the others."""
        task_schedule: TaskScheduler.Params | None = None
        """Picks the tasks, in place of `task_probs`."""
        input: hyperparams.Params | None = None
        """Each task's input. A held-out set may leave tasks out."""
        shared_layers: list[str] = []
        """Children, such as `encoder`, that the first task by name builds and all tasks use."""
        train: RunParams = RunParams()
        """The run's settings. Each task's `train` holds only how that task learns."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        self.CreateChild("task_schedule", self._SchedulerParams())
        inputs = self.InputsOf(p.input)
        if not self.task_names or set(self.task_names) != set(self.task_schedule.tasks):
            raise ParamsError(
                f"task_params has the tasks {self.task_names}, but task_probs or task_schedule has "
                f"{self.task_schedule.tasks}."
            )
        if unknown := inputs.keys() - self.task_names:
            raise ParamsError(f"input has {sorted(unknown)}, which are not in task_params.")
        shared: dict[str, BaseLayer] = {}
        for key in self.task_names:
            task = self._TaskParams(key)
            task.Set(name=task.name or key, input=inputs.get(key, task.input))
            self.CreateChild(key, task, scope=f"{key}/{task.name}", shared=shared)
            children = self.GetTask(key).children
            if lacking := set(p.shared_layers) - children.keys():
                raise ParamsError(
                    f"shared_layers has {sorted(lacking)}, but the task {key} has not."
                )
            shared = {name: children[name] for name in p.shared_layers}
        ema = WeightAverages(self.Weights(), p.train) if p.train.ema_decay else None
        for built in self.tasks:
            built.global_step, built.ema = self.global_step, ema

    def _TaskParams(self, key: str) -> BaseTask.Params:
        """Returns a task's params, with the run's settings reset. They must agree with `train`."""
        p, defaults = self.params, RunParams()
        task = p.task_params.Get(key)
        if not isinstance(task, BaseTask.Params):
            raise ParamsError(f"task_params.{key} must be a task's Params(), but is {task!r}.")
        task = task.Copy()
        for name in train_params.Changed(task.train, RunParams):
            if task.train.Get(name) != p.train.Get(name):
                raise ParamsError(
                    f"task_params.{key}.train.{name} has no effect on a model of several tasks. "
                    f"Set train.{name}."
                )
            task.train.Set(**{name: defaults.Get(name)})
        task.train.max_steps = p.train.max_steps  # Its schedule may follow that.
        return task

    def _SchedulerParams(self) -> TaskScheduler.Params:
        p = self.params
        if p.task_schedule and len(p.task_probs):
            raise ParamsError("set task_probs or task_schedule, not both.")
        probs = [(name, p.task_probs.Get(name)) for name in p.task_probs.GetKeys()]
        return p.task_schedule or ConstantScheduler.Params(task_probs=probs)

    @property
    def task_names(self) -> list[str]:
        return self.params.task_params.GetKeys()

    @property
    def run_params(self) -> RunParams:
        return self.params.train

    def GetTask(self, task_name: str | None = None) -> BaseTask:
        if task_name not in self.task_names:
            raise ParamsError(f"There is no task {task_name!r}, only {', '.join(self.task_names)}.")
        task: BaseTask = self._children[task_name]
        return task

    def SampleTaskName(self, step: int) -> str:
        return str(self.task_schedule.Sample(step))

    @staticmethod
    def InputsOf(input_params: Any) -> dict[str, BaseInputGenerator.Params]:
        return dict(input_params.IterParams()) if input_params else {}
