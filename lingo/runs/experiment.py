"""Chooses a run's params: the model's, then the record's, the user's overrides and the data's."""

from __future__ import annotations

import dataclasses
import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any

from lingo import datasets, model_registry
from lingo.core.base import precision
from lingo.core.base.layer import BaseLayer
from lingo.core.data.generators import own as own_inputs
from lingo.core.devices import mesh
from lingo.core.model.model_params import BaseModelParams, SingleTaskModelParams
from lingo.core.model.task import BaseTask
from lingo.core.params import (
    InstantiableParams,
    Params,
    ParamsError,
    assets,
    origins,
    settings,
    text,
    values,
)
from lingo.core.params.errors import ParamNameError
from lingo.core.params.settings import OverrideUsage, Setting
from lingo.core.params.trees import AllParams
from lingo.core.runtime import engines
from lingo.core.runtime.run_folder import Record
from lingo.errors import DatasetError, Suggest, UserError
from lingo.runs import data_sets, older_runs, overrides
from lingo.runs.overrides import DERIVED
from lingo.runs.startup import Setup

_log = logging.getLogger(__name__)
TRAIN = "Train"
_PRETRAINED = "task.pretrained"
_WHERE_IT_RAN = re.compile(r"cluster\..*|.*\.metric_history\.logdir")


def Choose(setup: Setup, *, as_recorded: bool) -> Experiment:
    """Resolves the params of the run that `setup` describes, and returns them as an Experiment.

    With `as_recorded` it starts from the params of the folder's run, if there is one, and reads no
    data. Otherwise it starts from the model's code, and derives from the data what is left open.
    """
    folder, record = setup.folder, setup.record
    recipe = _Recipe(setup)
    params = model_registry.ParamsOf(recipe, TRAIN, setup.name) if recipe else _StoredParams(setup)
    sets = datasets.GetDatasets(recipe) if recipe else []
    stored = older_runs.StoredRun(folder, record, params) if folder and record else None
    resumed = stored if as_recorded else None

    def IsOfModel(setting: Setting) -> bool:
        return not overrides.HeldOutSet(setting, params, sets)

    earlier = resumed.overrides if resumed else []
    if resumed:
        _Rebuild(params, list(filter(IsOfModel, earlier)), resumed.params)
    new = overrides.Effective(overrides.FromConfig(setup.config, params, recipe), params)
    # Naming the run's own class again swaps nothing, so what was recorded within it stays.
    classes = {str(old) for old in earlier if old.key.endswith(".cls")}
    new = [setting for setting in new if str(setting) not in classes]
    usages = {setting: OverrideUsage() for setting in new if IsOfModel(setting)}
    for setting, usage in usages.items():
        text.Override(params, setting, usage)
    kept = [old for old in earlier if not any(overrides.Replaces(s, old, params) for s in new)]
    effective = kept + new
    if user_overrides := [setting for setting in effective if setting.origin != DERIVED]:
        shown = map(overrides.Brief, overrides.Effective(user_overrides, params))
        _log.info("Overrides: %s", "; ".join(shown))

    if stored and any(setting.key == _PRETRAINED for setting in new):
        _CheckSamePretrained(stored, params.Get(_PRETRAINED))
    if resumed:
        assets.Load(params, resumed.folder.assets)
    data_sets.Attach(params, folder, record)
    if stored:
        effective += stored.KeepBehaviour(params, effective)
    if recipe and not resumed:
        if setup.config.download:
            _Download(recipe, params)
        settled = stored.RestoreProposals() if stored and data_sets.BeganInFormat1(params) else {}
        effective = Derive(recipe, params, effective, settled)
    if stored:
        effective += stored.KeepSchedule(params, effective)
    effective = _AdoptFiles(params, effective)

    chosen = Experiment(setup, recipe, params, effective, list(usages.items()))
    for setting in new:  # Their faults show now, whichever sets this command reads.
        dataset = overrides.HeldOutSet(setting, params, sets)
        if dataset and not chosen.InputParams(dataset):
            raise ParamsError(f"{setting.origin}: {setting.key}: {dataset} is no data set.")
    return chosen


def Derive(
    recipe: BaseModelParams, params: Any, given: list[Setting], settled: Mapping[str, Setting]
) -> list[Setting]:
    """Sets what the model derives from its data, where the user has not chosen.

    Returns those settings and the `given` ones, in an order that reproduces these params. A setting
    in `settled` replaces the model's proposal for the same key.
    """
    before: list[Setting] = []
    after: list[Setting] = []
    declined: list[Setting] = []
    for key, value in recipe.ProposeParams(params):
        setting = settled.get(key) or settings.Typed(key, value, DERIVED)
        overriding = [
            override
            for override in given + declined
            if overrides.Replaces(override, setting, params)
        ]
        # A user who chooses a class, such as a tokenizer, still leaves its params open.
        if any(
            override in declined or not overrides.ChoseClassOf(override, setting, params)
            for override in overriding
        ):
            declined.append(setting)
        else:
            text.Override(params, setting)  # At once, since the next proposal may read it.
            (after if overriding else before).append(setting)
    return before + given + after


@dataclasses.dataclass
class Experiment:
    """A model's params with all of a run's overrides applied, and the means to build it."""

    setup: Setup
    recipe: BaseModelParams | None
    """The `ModelParams` that give its data sets, or None for a run that Lingvo wrote."""
    params: Any
    """The model's params, with the training input."""
    overrides: list[Setting]
    _usages: list[tuple[Setting, OverrideUsage]]

    @property
    def name(self) -> str | None:
        """The model's name, if it has one."""
        return self.setup.name or None

    def Build(self, params: Any = None) -> Any:
        """Builds the model from these or the given params. Refuses overrides with no effect."""
        params, setup = params or self.params, self.setup
        if (setup.joined or setup.tpu) and mesh.Find(params):
            raise UserError(
                "device_mesh_shape spans the devices of one process, not a cluster or a TPU. Leave "
                "out --cluster_spec, TF_CONFIG and --tpu, or set device_mesh_shape to None."
            )
        cluster = setup.placement.MakeCluster(params.cluster, setup.tpu.cores if setup.tpu else 0)
        engine = setup.tpu.MakeEngine(cluster, params.train) if setup.tpu else setup.joined
        engine = engine or engines.For(cluster, params, trains=setup.placement.trains)
        model = engine.Build(params)
        for hook in [*model.run_params.hooks, model.run_params.early_stop]:
            if hook:  # The trainer builds these.
                hook._UseAll()
        for setting, usage in self._usages:
            if not usage.used:
                raise ParamsError(
                    f"{setting.origin}: {setting.key} has no effect: {usage.why_unused}"
                )
        dtypes = {layer.fprop_dtype for layer in model.Layers()}
        for name in sorted(dtype.name for dtype in dtypes if not precision.IsNative(dtype)):
            _log.warning(
                "This CPU has no %s instructions, so it will be slower than float32.", name
            )
        return model

    def BuildToTrain(self, params: Any = None) -> Any:
        """Builds the model as `Build` does, and checks its training data."""
        model = self.Build(params)
        self.CheckData([(task, task.input_generator) for task in model.tasks])
        return model

    def CheckData(self, inputs: list[tuple[BaseTask, Any]]) -> None:
        """Fetches the data if asked to, and checks it, so that a bad file fails at the start."""
        for task, generator in inputs:
            if self.setup.config.download and generator.DOWNLOAD_FOLDER:
                generator.Download()
            task.CheckData(generator)

    def HeldOutSets(self, only: str | None = None) -> dict[str, Any]:
        """Returns the input params of each set but `Train`, or of `only` one, in lower case."""
        if not self.recipe:
            return {"Test": self.params.input} if self._NamesOtherData() else {}
        found = {}
        for dataset in datasets.GetDatasets(self.recipe):
            is_wanted = dataset != TRAIN and only in (None, dataset.lower())
            params = self.InputParams(dataset) if is_wanted else None
            if params and self.recipe.HasDataset(params):
                found[dataset] = params
        return found

    def Dataset(self, name: str) -> tuple[str, Any]:
        """The name and input params of a set, `Train` included, whatever its case."""
        # The other sets' files may be absent.
        sets = {TRAIN: self.params.input} | self.HeldOutSets(only=name.lower())
        for dataset, params in sets.items():
            if dataset.lower() == name.lower():
                return dataset, params
        if not self.recipe:
            raise DatasetError(
                f"params.txt has no {name} set, but only one input, usually the training set. Add "
                "--model for that model's own sets, or override the input's files and score them "
                "as test. --job=evaler_train scores that input as it is."
            )
        known = [dataset.lower() for dataset in [TRAIN, *self.HeldOutSets()]]
        cure = Suggest(name, known)
        if isinstance(self.recipe, _OnGivenData):
            cure = " A run does not keep data from Python: give it as dev_data or test_data."
        raise DatasetError(
            f"{self.name or 'The run'} has no data set {name}. It has {', '.join(known)}.{cure}"
        )

    def ToRecord(self, data: dict[str, str], held_out: dict[str, str]) -> Record:
        pairs: list[tuple[str, str]] = []
        is_derived: dict[str, bool] = {}
        for setting in self.overrides:
            for key, value in overrides.AsText(setting):
                pairs.append((key, value))
                is_derived[key] = setting.origin == DERIVED
        derived = [key for key in is_derived if is_derived[key]]
        setup = self.setup
        return Record(setup.name, setup.imports, pairs, setup.seed, data, held_out, derived)

    def InputParams(self, dataset: str) -> Any:
        """Returns a set's input params with overrides, or None if `dataset` is not a set."""
        assert self.recipe is not None
        try:
            found = self.recipe.GetDatasetParams(dataset)
        except DatasetError:
            return None
        inputs = self.params.cls.InputsOf(found).values() if isinstance(found, Params) else [None]
        if not all(isinstance(p, InstantiableParams) and hasattr(p.cls, "Seek") for p in inputs):
            return None
        params = self.params.Copy().Set(input=found.Copy())
        withheld = self._KeysOfTraining(self.recipe.GetDatasetParams(TRAIN), found)
        for setting in self.overrides:
            key = params._CanonicalKey(setting.key)
            if key.startswith("input.") and key.partition("[")[0] not in withheld:
                try:
                    text.Override(params, setting)
                except ParamNameError:
                    continue  # A param that only the training input has.
        for setting in self.overrides:
            if overrides.HeldOutSet(setting, params, [dataset]):
                key = f"input.{setting.key.partition('.')[2]}"
                origin = f"{setting.origin}, {setting.key}"
                text.Override(params, dataclasses.replace(setting, key=key, origin=origin))
        data_sets.ShareCatalogues(self.params, params.input)
        return params.input

    def _KeysOfTraining(self, default: Any, held_out: Any) -> set[str]:
        """The keys under `input` whose overrides do not reach a held-out set."""
        training = self.params.cls.InputsOf(default)
        keys = {
            overrides.InputKey(task, name)
            for task, p in self.params.cls.InputsOf(held_out).items()
            for name in p.GetKeys()
            if overrides.ChoosesData(name, training.get(task, p), p)
        }
        # Such a run has scored only `num_samples` examples of each set, and goes on doing so.
        return keys - {"input.num_samples"} if data_sets.BeganInFormat1(self.params) else keys

    def _NamesOtherData(self) -> bool:
        """Whether an override of the input is something other than a number, such as a path."""
        keys = (self.params._CanonicalKey(setting.key) for setting in self.overrides)
        return any(
            key.startswith("input.") and not isinstance(self.params.Get(key), (int, float))
            for key in keys
        )


class _OnGivenData(SingleTaskModelParams):
    """A task with the data sets that a program handed in."""

    def __init__(self, task: Any, inputs: dict[str, Any]) -> None:
        self._task, self._inputs = task, inputs

    def Task(self) -> Any:
        return self._task.Copy()

    def GetAllDatasetParams(self) -> dict[str, Any]:
        return self._inputs

    def ProposeParams(self, p: Any) -> Iterator[tuple[str, Any]]:
        key = "task.train.learning_rate"  # Lingvo's default is 0, at which nothing is learnt.
        # An override is not read here, since that would count as its effect.
        if not (origins.Assignment(p, key) or p.Get(key) or p.train.learner):
            yield key, 1e-3


def _Recipe(setup: Setup) -> BaseModelParams | None:
    """Returns the `ModelParams` that give the model and its data, or None for Lingvo's run."""
    model, given = setup.config.model, setup.config.data
    inputs = {name: own_inputs.InputFor(x, f"{name.lower()}_data") for name, x in given.items()}
    if setup.name:
        recipe: BaseModelParams = (model if isinstance(model, type) else _Class(setup.name))()
        if given:
            raise UserError(
                f"{setup.name} reads its own data, so {next(iter(given)).lower()}_data has no "
                "effect. Give data_dir, or give a task's params in place of the model."
            )
        return recipe
    if model is None:
        if not setup.record:
            return None
        stored = _StoredParams(setup)
        return _OnGivenData(stored.task, {TRAIN: stored.input} | inputs)
    if not isinstance(model, BaseTask.Params):
        raise UserError(
            "model must be a registered name, a ModelParams class or a task's Params(), but is "
            f"{model!r:.80}."
        )
    if TRAIN not in inputs:
        if not setup.record:
            raise UserError("A task's params need data. Give train_data: arrays or a Dataset.")
        inputs[TRAIN] = own_inputs.GivenArrays.Params()
    return _OnGivenData(model.Copy().Set(name=model.name or model.cls.__name__.lower()), inputs)


def _Class(name: str) -> Any:
    """Returns the registered class of this name, or else the newest unregistered one."""
    unseen, found = [BaseModelParams], []
    while unseen and name not in model_registry.ListModels():
        cls = unseen.pop(0)
        unseen += cls.__subclasses__()
        if f"{cls.__module__}.{cls.__name__}" == name:
            found.append(cls)
    return found[-1] if found else model_registry.GetClass(name)


def _StoredParams(setup: Setup) -> Any:
    """Returns the params in a run's `params.txt`, without its cluster and its folder."""
    assert setup.folder is not None
    lines = settings.ReadFile(setup.folder.params_file)
    params = text.Build([line for line in lines if not _WHERE_IT_RAN.fullmatch(line.key)])
    if not setup.record:
        older_runs.KeepLingvosLayers(params, lines)
    return params


def _Rebuild(params: Any, recorded: list[Setting], stored: list[Setting]) -> None:
    """Changes a model's default params into a run's own, even if its code has changed since."""
    for setting in recorded:
        text.Load(params, [setting])
    today = settings.Split(params.ToText())
    for own in AllParams(params) if stored else ():
        if isinstance(own, BaseLayer.Params):
            own._ResetOmitted()
    text.Load(params, stored)
    # A record sets a list item by item, so it cannot say that the list was made shorter.
    lists = tuple(f"{x.key.partition('[')[0]}[" for x in recorded if "[" in x.key)
    changes = {
        key: (default, own)
        for key, (default, own) in settings.Compare(today, settings.Split(params.ToText())).items()
        if own is not None or not key.startswith(lists)
    }
    if changes:
        shown = settings.Describe(changes)
        _log.warning("The model's code has changed. Using the run's own params:\n%s", shown)


def _CheckSamePretrained(stored: older_runs.StoredRun, source: str) -> None:
    """Refuses a `--pretrained` other than the one that the run's checkpoints began from."""
    before = next((x.text for x in stored.params if x.key == _PRETRAINED), None)
    if stored.folder.has_checkpoints and before not in (None, values.Format(source)):
        raise UserError(
            f"{stored.folder} holds a run of --pretrained={before}, not {source!r}. Choose another "
            "--logdir, or give --logdir alone to use that run."
        )


def _Download(recipe: BaseModelParams, params: Any) -> None:
    """Fetches the training data, and what else the model needs to propose its params."""
    for p in params.cls.InputsOf(params.input).values():
        if p.cls.DOWNLOAD_FOLDER:
            p.Instantiate().Download()
    recipe.Download(params)


def _AdoptFiles(params: Any, given: list[Setting]) -> list[Setting]:
    """Puts a reference in place of the path of each file that the run is to keep."""
    adopted: list[Setting] = []
    for key, reference in assets.ReadPaths(params).items():
        params.Get(key)  # An override that named the path has now had its effect.
        adopted.append(settings.Typed(key, reference, DERIVED))
        text.Override(params, adopted[-1])
    return overrides.Effective(given + adopted, params) if adopted else given
