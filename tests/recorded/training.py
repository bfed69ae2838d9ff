"""Trains a file of models/ under Lingvo or under lingo, in a graph and a session.

Such a file is written as Lingvo's users write one, and registers a class named `Model`. Its input
gives the same batch at every step, and nothing in it is random but the initial weights.
"""

import contextlib
import importlib
import re
import sys
import types

import numpy as np
import tensorflow as tf

from tests.recorded import harness

MODELS = sorted(path.stem for path in (harness.FOLDER / "models").glob("*.py"))
STEPS, LATER_STEPS = 5, 2


def ValuesPath(name):
    return harness.FOLDER / "values" / "models" / f"{name}.json"


def Load(name, package):
    """The file's `Model`, with one word changed: the name of the package."""
    path = harness.FOLDER / "models" / f"{name}.py"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(path)
    exec(
        compile(re.sub(r"\blingo\b", package, path.read_text("utf-8")), path, "exec"), vars(module)
    )
    return module.Model


@contextlib.contextmanager
def _Session(source, package, folder):
    """Yields a session with the model's training graph, the model, and its checkpointer."""
    checkpointer = importlib.import_module(f"{package}.core.checkpointer")
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.compat.v1.set_random_seed(1234)
        params = source().Model()
        params.input = source().Train()
        model = params.Instantiate()
        model.ConstructFPropBPropGraph()
        yield session, model, checkpointer.Checkpointer(str(folder), model)


def _Losses(session, model, steps):
    task = model.GetTask()
    return np.array([session.run([task.loss, task.train_op])[0] for _ in range(steps)])


def Train(source, package, folder):
    """Takes `STEPS` steps, saves a checkpoint in `folder`, and takes `LATER_STEPS` more."""
    folder.mkdir()
    with _Session(source, package, folder) as (session, model, checkpoints):
        session.run(tf.compat.v1.global_variables_initializer())
        weights = session.run({v.op.name: v for v in model.GetTask().vars.Flatten()})
        results = {f"initial/{name}": harness.Digest(value) for name, value in weights.items()}
        results["losses"] = _Losses(session, model, STEPS)
        checkpoints.Save(session, STEPS)
        results["later losses"] = _Losses(session, model, LATER_STEPS)
    saved = tf.train.list_variables(tf.train.latest_checkpoint(str(folder)))
    shared = [(name, shape) for name, shape in saved if not name.startswith("lingo/")]
    return results | {f"saved/{name}": list(shape) for name, shape in shared}


def Resume(source, package, folder):
    """The losses of `LATER_STEPS` steps from the checkpoint in `folder`."""
    with _Session(source, package, folder) as (session, model, checkpoints):
        checkpoints.RestoreFromPath(session, tf.train.latest_checkpoint(str(folder)))
        return _Losses(session, model, LATER_STEPS)
