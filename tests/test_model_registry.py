import importlib
import os
import pkgutil
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import lingo.tasks
from lingo import datasets, model_registry
from lingo.core import base_input_generator, base_model, base_model_params
from lingo.errors import UserError
from lingo.runs import user_code
from tests.slow import SlowExcept
from tests.tasks.image import made_up

OURS = sorted(model_registry._Catalog())


@pytest.fixture
def register(monkeypatch):
    """Registers a subclass of `base` as if `module` had defined it, for this test only."""
    monkeypatch.setattr(model_registry, "_registered", {})

    def Register(base, module="my", **options):
        cls = type("Net", (base,), {"__module__": module, "__doc__": "Mine.\n\nMore."})
        return model_registry.RegisterSingleTaskModel(**options)(cls)

    return Register


class ByMethod(base_model_params.SingleTaskModelParams):
    TASK = base_model.BaseTask.Params(name="net")
    INPUT = base_input_generator.BaseInputGenerator.Params(batch_size=2)

    def Task(self):
        return self.TASK

    def Train(self):
        return self.INPUT

    def Test(self, batch_size=5):
        return self.INPUT.Copy().Set(batch_size=batch_size)

    def Dev(self):
        raise NotImplementedError

    def Helper(self, size):
        return size

    def _Private(self):
        return self.INPUT


class ByTable(ByMethod):
    def GetAllDatasetParams(self):
        return {"Train": self.Train(), "Far": self.Test(9)}


@pytest.mark.parametrize(
    ("module", "options", "name"),
    [
        ("my", {}, "my.Net"),
        ("my.params.small", {}, "my.small.Net"),
        ("params", {}, "params.Net"),
        ("my", {"name": "zoo.Best"}, "zoo.Best"),
    ],
)
def test_a_model_is_named_after_its_module(register, module, options, name):
    assert register(ByMethod, module, **options) is model_registry.GetClass(name)
    assert model_registry.ListModels()[name] == "Mine."
    assert model_registry.GetParams(name, "Train").model == name


def test_a_tests_own_model_is_under_test_too(register):
    assert register(ByMethod, "net_test") is model_registry.GetClass("test.Net")


def test_a_name_is_taken_once_but_may_be_reloaded(register):
    register(ByMethod)
    assert register(ByTable) is model_registry.GetClass("my.Net")
    with pytest.raises(UserError, match="registered already, by my"):
        register(ByMethod, "other", name="my.Net")
    with pytest.raises(UserError, match="one of lingo's models"):
        register(ByMethod, name="image.mnist.LeNet5")
    with pytest.raises(UserError, match=r"must derive from .*SingleTaskModelParams"):
        register(base_model_params.MultiTaskModelParams)


def test_an_unknown_model_suggests_the_nearest():
    with pytest.raises(LookupError, match=r"Did you mean image\.mnist\.LeNet5"):
        model_registry.GetClass("mnist.lenet5")


def test_data_sets_are_methods_or_a_table(register):
    assert datasets.GetDatasets(ByMethod) == ["Dev", "Test", "Train"]
    assert datasets.GetDatasets(ByTable()) == ["Far", "Train"]
    register(ByMethod)
    register(ByTable, "table")
    assert model_registry.GetParams("my.Net", "Test").input.batch_size == 5
    assert model_registry.GetParams("table.Net", "Far").input.batch_size == 9
    with pytest.raises(base_model_params.DatasetError, match=r"It has Far, Train\."):
        model_registry.GetParams("table.Net", "Test")


@pytest.mark.parametrize("dataset", ["Dev", "Far", "Task", "TASK", "_Private", "GetDatasetParams"])
def test_other_names_are_no_data_sets(register, dataset):
    register(ByMethod)
    with pytest.raises(base_model_params.DatasetError, match=f"has no data set {dataset}"):
        model_registry.GetParams("my.Net", dataset)


def test_changing_the_params_does_not_change_the_next_ones(register):
    register(ByMethod)
    model_registry.GetParams("my.Net", "Train").Set(**{"task.name": "x", "input.batch_size": 7})
    again = model_registry.GetParams("my.Net", "Train")
    assert (again.task.name, again.input.batch_size) == ("net", 2)


def test_a_task_that_forgets_to_return_is_told(register):
    register(type("Forgetful", (ByMethod,), {"TASK": None}))
    with pytest.raises(UserError, match=r"Net\.Task\(\) returns None"):
        model_registry.GetParams("my.Net", "Train")


def test_reading_the_source_finds_what_importing_registers():
    for module in pkgutil.walk_packages(lingo.tasks.__path__, "lingo.tasks."):
        importlib.import_module(module.name)
    imported = {
        name: (cls.__module__, (cls.__doc__ or "").partition("\n")[0])
        for name, cls in model_registry._registered.items()
        if cls.__module__.startswith("lingo.")
    }
    listed = model_registry.ListModels()
    assert imported == {
        name: (model_registry._Catalog()[name].module, listed[name]) for name in OURS
    }
    assert all(listed[name] for name in OURS)
    assert model_registry.GetAllRegisteredClasses().keys() == listed.keys()


def ByClass(name):
    experiment = model_registry.GetClass(name)()
    try:
        sets = experiment.GetAllDatasetParams()
    except datasets.GetAllDatasetParamsNotImplementedError:
        sets = {key: getattr(experiment, key)() for key in datasets.GetDatasets(experiment)}
    return experiment.Model().Set(input=sets["Train"]), sets.values()


def ByName(name):
    sets = datasets.GetDatasets(model_registry.GetClass(name))
    inputs = [model_registry.GetParams(name, dataset).input for dataset in sets]
    return model_registry.GetParams(name, "Train"), inputs


@pytest.mark.parametrize(
    "name", SlowExcept(OURS, "image.mnist.DigitAndParity", "mt.own.Transformer")
)
def test_each_model_builds_in_a_graph_as_lingvos_model_tests_ask(name):
    with tf.Graph().as_default():
        (p, inputs), (same, same_inputs) = ByName(name), ByClass(name)
        assert same.Set(model=p.model).ToText() == p.ToText() and inputs == list(same_inputs)
        assert p.model is not None
        p.cluster.mode = "sync"
        p.cluster.job = "decoder"
        p.cluster.decoder.replicas = 1
        with p.cluster.Instantiate():
            model = p.Instantiate()
    assert isinstance(model, base_model.BaseModel)
    assert bool(model.ema) == bool(model.params.train.ema_decay)
    for input_params in inputs:
        for one in model.InputsOf(input_params).values():
            assert issubclass(one.cls, base_input_generator.BaseInputGenerator)
            is_sequence = issubclass(one.cls, base_input_generator.BaseSequenceInputGenerator)
            if is_sequence and one.num_samples and one != p.input:
                assert one.num_batcher_threads == 1


@pytest.mark.slow
@pytest.mark.parametrize("dataset", ["Train", "Dev"])
def test_a_model_built_by_hand_follows_its_data_and_keeps_what_was_set(tmp_path, dataset):
    made_up.WriteClasses(tmp_path, lambda _, random: random.integers(256, size=[9, 12], dtype="u1"))
    p = model_registry.GetParams("image.own.Classifier", dataset)
    p.input.Set(data_dir=str(tmp_path), batch_size=2, flat_below=0.0)
    p.task.extract.stage_dims = [4]
    task = p.Instantiate().GetTask()
    built = task.input.params
    assert (built.class_names, built.data_shape, built.flat_below) == (["a", "b"], (9, 12, 1), 0)
    assert (built.split, task.do_eval) == (dataset.lower(), dataset == "Dev")
    assert np.isfinite(task.FPropDefaultTheta()[0]["loss"][0])
    assert not p.input.class_names


@pytest.mark.slow
def test_onednn_is_known_before_tensorflow_is_imported(tmp_path):
    path = tmp_path / "convs.py"
    path.write_text(
        "from lingo import model_registry\n"
        "from lingo.core.base_model_params import SingleTaskModelParams\n"
        "FAST = True\n"
        "@model_registry.RegisterSingleTaskModel(onednn=FAST)\n"
        "class Convs(SingleTaskModelParams): pass\n"
    )
    assert user_code.WantsOneDnn("convs.Convs", [str(path)])
    names = ["image.mnist.LeNet5", "bench.Lstm", "unknown"]
    assert [user_code.WantsOneDnn(name, []) for name in names] == [True, False, False]
    assert model_registry._with_onednn <= model_registry.ListModels().keys()


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="lingo chooses oneDNN only on x86")
@pytest.mark.parametrize(("call", "setting"), [("Predict('x.png')", "1"), ("Export()", "0")])
def test_an_export_does_without_onednn(tmp_path, call, setting):
    script = (
        "import contextlib, os, lingo\n"
        "run = lingo.Load('untrained', model='image.mnist.LeNet5')\n"
        f"with contextlib.suppress(lingo.errors.UserError): run.{call}\n"
        "print(os.environ['TF_ENABLE_ONEDNN_OPTS'])"
    )
    env = {key: value for key, value in os.environ.items() if key != "TF_ENABLE_ONEDNN_OPTS"}
    env["PYTHONPATH"] = str(Path(model_registry.__file__).parents[1])
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.stdout.split() == [setting], done.stderr
