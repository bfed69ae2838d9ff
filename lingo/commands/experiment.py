"""Turns flags, and what a run has recorded, into the params of a model and its data sets."""

from __future__ import annotations

import argparse
import dataclasses
import logging
import random
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lingo import datasets, model_registry
from lingo.commands import cluster_flags, console, older_runs, overrides, proposals, user_code
from lingo.core.params import (
    InstantiableParams,
    Params,
    ParamsError,
    assets,
    settings,
    text,
)
from lingo.core.params.errors import ParamNameError
from lingo.core.params.params import Receipt
from lingo.core.params.settings import Setting
from lingo.core.runtime.run_folder import Record, RunFolder
from lingo.errors import DatasetError, Suggest, UserError

if TYPE_CHECKING:
    from lingo.core.runtime.engines import Engine
    from lingo.core.runtime.engines import tpu as tpu_engine

_log = logging.getLogger(__name__)
TRAIN = "Train"
_WHERE_IT_RAN = re.compile(r"cluster\..*|.*\.metric_history\.logdir")


def FolderFor(args: argparse.Namespace) -> RunFolder:
    """The run's folder that the flags name or imply."""
    if not args.logdir and not args.model:
        raise UserError(
            "Name a model, as in --model=image.mnist.LeNet5, or a run with --logdir. --mode=list "
            "shows the models, and --help the flags."
        )
    return RunFolder(args.logdir or Path.cwd() / "runs" / Path(args.model).name)


@dataclasses.dataclass
class Experiment:
    """A model, with everything laid over it that makes one run."""

    name: str
    imports: list[str]
    seed: int
    params: Any
    """The model's params, with the training input."""
    overrides: list[Setting]
    _receipts: dict[Setting, Receipt]
    request: cluster_flags.Request = dataclasses.field(default_factory=cluster_flags.Request)
    """Where it runs, which is no part of the record: a run may resume anywhere."""
    joined: Engine | None = None
    """The engine, if this process trains with others."""
    tpu: tpu_engine.Slice | None = None
    """The TPU that it trains on."""

    @classmethod
    def FromFlags(
        cls, args: argparse.Namespace, run: RunFolder | None, *, as_recorded: bool
    ) -> Experiment:
        """Starts TensorFlow, imports the user's code and applies the overrides.

        Args:
            args: The flags.
            run: The folder, if any, whose record gives what the flags leave out.
            as_recorded: Starts from the run's params, and not from the model's defaults.
        """
        record = run.ReadRecord() if run else None
        name, seed = _Identify(args, run, record)
        imports = _Imports(args, record)
        if name and not imports and name not in model_registry.ListModels():
            model_registry.GetClass(name)  # It fails now, before TensorFlow's slow import.
        request = StartTensorFlow(args, record)
        joined = _Join(request) if request.jobs else None
        tpu = _StartTpu(request.tpu, request.timeout) if request.tpu and request.trains else None
        _SetSeeds(seed)
        user_code.Import(imports)
        from lingo.commands import data_sets

        earlier = []
        if not name:
            assert run is not None
            params = _LingvoParams(run)
        else:
            params = model_registry.GetParams(name, TRAIN)
        sets = datasets.GetDatasets(model_registry.GetClass(name)) if name else []

        def IsOfModel(setting: Setting) -> bool:
            return not overrides.HeldOutSet(setting, params, sets)

        if run and record and as_recorded:
            earlier = [Setting(key, value, "the run's record") for key, value in record.overrides]
            _Rebuild(params, list(filter(IsOfModel, earlier)), run)
        new = overrides.InForce(overrides.FromFlags(args, params), params)
        # Naming the run's own class again swaps nothing, so what was recorded within it stays.
        classes = {str(old) for old in earlier if old.key.endswith(".cls")}
        new = [setting for setting in new if str(setting) not in classes]
        receipts = {setting: Receipt() for setting in filter(IsOfModel, new)}
        for setting, receipt in receipts.items():
            text.Override(params, setting, receipt)
        kept = [old for old in earlier if not any(overrides.Replaces(s, old, params) for s in new)]
        if kept or new:
            _log.info("Overrides: %s", "; ".join(map(_Brief, kept + new)))
        if run and record and as_recorded:
            assets.Load(params, run.assets)
        in_force = kept + new
        data_sets.Attach(params, run, record)
        if run and record:
            in_force += older_runs.KeepBehaviour(params, run, record, in_force)
        if name and not (record and as_recorded):
            if args.download:
                proposals.Download(name, params)
            settled = {}
            if run and record and data_sets.BeganInFormat1(params):
                settled = older_runs.RestoreProposals(run, record)
            in_force = proposals.Apply(name, params, in_force, settled)
        in_force = proposals.AdoptFiles(params, in_force)
        chosen = cls(name, imports, seed, params, in_force, receipts, request, joined, tpu)
        for setting in new:  # Their faults show now, whichever sets this command reads.
            dataset = overrides.HeldOutSet(setting, params, sets)
            if dataset and not chosen._InputParams(dataset):
                raise ParamsError(f"{setting.origin}: {setting.key}: {dataset} is no data set.")
        return chosen

    def Build(self) -> Any:
        """The model. An override that nothing in it used is an error."""
        from lingo.core.devices import mesh
        from lingo.core.runtime import engines

        if (self.joined or self.tpu) and mesh.Find(self.params):
            raise UserError(
                "device_mesh_shape spans the devices of one process, not a cluster or a TPU. Leave "
                "out --cluster_spec, TF_CONFIG and --tpu, or set device_mesh_shape to None."
            )
        cluster = self.request.MakeCluster(self.params.cluster, self.tpu.cores if self.tpu else 0)
        engine = self.joined
        if self.tpu:
            engine = self.tpu.MakeEngine(cluster, self.params.train)
        engine = engine or engines.For(cluster, self.params, trains=self.request.trains)
        model = engine.Build(self.params)
        for hook in [*model.run_params.hooks, model.run_params.early_stop]:
            if hook:  # The trainer builds these.
                hook._UseAll()
        for setting, receipt in self._receipts.items():
            if not receipt.used:
                raise ParamsError(
                    f"{setting.origin}: {setting.key} has no effect: the model computes that value "
                    "from other params, or does not build that part. --mode=inspect_params shows "
                    "the rest."
                )
        _WarnOfSlowPrecision(model)
        return model

    def HeldOutSets(self, only: str | None = None) -> dict[str, Any]:
        """The input params of each data set but `Train`, or of `only` one, in lower case."""
        if not self.name:
            return {"Test": self.params.input} if self._NamesOtherData() else {}
        found = {}
        for dataset in datasets.GetDatasets(model_registry.GetClass(self.name)):
            is_wanted = dataset != TRAIN and only in (None, dataset.lower())
            params = self._InputParams(dataset) if is_wanted else None
            if params and model_registry.GetClass(self.name)().HasDataset(params):
                found[dataset] = params
        return found

    def Dataset(self, name: str) -> tuple[str, Any]:
        """The name and input params of a set, `Train` included, whatever its case."""
        # The other sets' files may be absent.
        sets = {TRAIN: self.params.input} | self.HeldOutSets(only=name.lower())
        for dataset, params in sets.items():
            if dataset.lower() == name.lower():
                return dataset, params
        if not self.name:
            raise DatasetError(
                f"params.txt has no {name} set, but only one input, usually the training set. Add "
                "--model for that model's own sets, or override the input's files and score them "
                "as test. --job=evaler_train scores that input as it is."
            )
        known = [dataset.lower() for dataset in [TRAIN, *self.HeldOutSets()]]
        raise DatasetError(
            f"{self.name} has no data set {name}. It has {', '.join(known)}."
            f"{Suggest(name, known)}"
        )

    def ToRecord(self, data: dict[str, str], held_out: dict[str, str]) -> Record:
        pairs = [(setting.key, setting.text) for setting in self.overrides]
        return Record(self.name, self.imports, pairs, self.seed, data, held_out)

    def _NamesOtherData(self) -> bool:
        """Whether an override of the input is a name or a path, and not just a size."""
        keys = (self.params._Home(setting.key) for setting in self.overrides)
        return any(
            key.startswith("input.") and not isinstance(self.params.Get(key), (int, float))
            for key in keys
        )

    def _InputParams(self, dataset: str) -> Any:
        """A set's params under the overrides, or None if the method is only a helper."""
        from lingo.commands import data_sets

        try:
            found = model_registry.GetClass(self.name)().GetDatasetParams(dataset)
        except DatasetError:
            return None
        inputs = self.params.cls.InputsOf(found).values() if isinstance(found, Params) else [None]
        if not all(isinstance(p, InstantiableParams) and hasattr(p.cls, "Seek") for p in inputs):
            return None
        params = self.params.Copy().Set(input=found)
        withheld = self._KeysOfTraining(found)
        for setting in self.overrides:
            key = params._Home(setting.key)
            if key.startswith("input.") and key.partition("[")[0] not in withheld:
                try:
                    text.Override(params, setting)
                except ParamNameError:
                    continue  # A param that only the training input has.
        for setting in self.overrides:
            if overrides.HeldOutSet(setting, params, [dataset]):
                key = f"input.{setting.key.partition('.')[2]}"
                text.Override(
                    params, Setting(key, setting.text, f"{setting.origin}, {setting.key}")
                )
        data_sets.Share(self.params, params.input)
        return params.input

    def _KeysOfTraining(self, held_out: Any) -> set[str]:
        """The keys under `input` whose overrides do not reach a held-out set."""
        from lingo.commands import data_sets

        default = model_registry.GetClass(self.name)().GetDatasetParams(TRAIN)
        training = self.params.cls.InputsOf(default)
        keys = {
            overrides.InputKey(task, name)
            for task, p in self.params.cls.InputsOf(held_out).items()
            for name in p.GetKeys()
            if overrides.ChoosesData(name, training.get(task, p), p)
        }
        # Such a run has scored only so many examples of each set, and goes on doing so.
        return keys - {"input.num_samples"} if data_sets.BeganInFormat1(self.params) else keys


def StartTensorFlow(args: argparse.Namespace, record: Record | None) -> cluster_flags.Request:
    """Imports TensorFlow, set up as the flags and the model's registration ask."""
    request = cluster_flags.Read(args)
    name = record.model if record else args.model
    onednn = model_registry.WantsOneDnn(name, map(Path, _Imports(args, record)))
    device = "cpu" if request.gpus == 0 else args.run_locally
    console.StartTensorFlow(verbose=args.logtostderr, device=device, onednn=onednn)
    from lingo.core.devices import local

    local.MakeCpus(request.cpus or 1)  # Now, because the user's code may run an op.
    if not request.jobs:
        local.RequireGpus(request.gpus or 0)
    return request


def _Join(request: cluster_flags.Request) -> Engine:
    from lingo.core.devices.cluster import Cluster
    from lingo.core.runtime import engines

    return engines.Join(request.MakeCluster(Cluster.Params()), request.jobs, request.timeout)


def _StartTpu(target: str, timeout: float) -> tpu_engine.Slice:
    from lingo.core.runtime.engines import tpu

    return tpu.Slice(target, timeout)


def _Imports(args: argparse.Namespace, record: Record | None) -> list[str]:
    return user_code.Locate(args.model_imports) or (record.imports if record else [])


def _Identify(
    args: argparse.Namespace, run: RunFolder | None, record: Record | None
) -> tuple[str, int]:
    """The model's name ("" for a run that has only its params.txt) and the seed."""
    if record is None:
        if not args.model and not (run and run.params_file.is_file()):
            raise UserError(f"{run} is not a run's folder. Add --model to start a run there.")
        return args.model or "", args.seed or 0
    for flag, given, recorded in (
        ("model", args.model, record.model),
        ("seed", args.seed, record.seed),
    ):
        if given is not None and given != recorded:
            raise UserError(
                f"{run} holds a run of --{flag}={recorded}, not {given}. Choose another --logdir, "
                f"or leave out --{flag} to use that run."
            )
    return record.model, record.seed


def _LingvoParams(run: RunFolder) -> Any:
    """What a run without a record was, less the machines and the folder that it ran in."""
    lines = settings.ReadFile(run.params_file)
    return text.Build([line for line in lines if not _WHERE_IT_RAN.fullmatch(line.key)])


def _Brief(setting: Setting) -> str:
    """A value, such as a list of class names, may fill pages. `params.txt` has it all."""
    return str(setting) if len(setting.text) <= 200 else f"{setting.key} : {setting.text[:60]}..."


def _WarnOfSlowPrecision(model: Any) -> None:
    from lingo.core.base import precision

    slow = {x.fprop_dtype.name for x in model.Layers() if not precision.IsNative(x.fprop_dtype)}
    for name in sorted(slow):
        _log.warning("This CPU has no %s instructions, so it will be slower than float32.", name)


def _Rebuild(params: Any, recorded: list[Setting], run: RunFolder) -> None:
    """Makes a model's default params those of a run, even if its code has changed since."""
    for setting in recorded:
        text.Override(params, setting)
    today = params.Copy()
    text.Load(params, settings.ReadFile(run.params_file))
    if difference := overrides.Changes(today.ToText(), params.ToText()):
        _log.warning("The model's code has changed. Using the run's own params:\n%s", difference)


def _SetSeeds(seed: int) -> None:
    import tensorflow as tf

    tf.random.set_seed(seed)
    random.seed(seed)  # lingo draws from neither of these, but a user's model file may.
    np.random.seed(seed)


def ForInspection(args: argparse.Namespace) -> Experiment:
    """The experiment that `--model` names, or else the run in `--logdir`."""
    run = FolderFor(args)
    return Experiment.FromFlags(args, None if args.model else run, as_recorded=True)
