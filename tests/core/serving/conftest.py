"""A task of one weight matrix, whose `Inference()` each test supplies."""

import numpy as np
import pytest

from lingo.core import base_model, py_utils
from lingo.core.runtime import bundles
from lingo.core.serving import live_model

W = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def make_params():
    def Make(inference, example=None):
        class Task(base_model.BaseTask):
            def _CreateLayerVariables(self):
                self.CreateVariable("w", py_utils.WeightParams(W.shape))

            Inference = inference
            InferenceExample = example or base_model.BaseTask.InferenceExample

        return base_model.SingleTaskModel.Params(Task.Params(name="net"))

    return Make


@pytest.fixture
def make_checkpoint(tmp_path):
    def Make(w=W, step=1, name="net/w/var"):
        prefix = tmp_path / "train" / f"ckpt-{step:08d}"
        bundles.Write(prefix, {name: w})
        return prefix

    return Make


@pytest.fixture
def make_live(make_params, tmp_path):
    def Make(inference, example=None, w=W):
        live = live_model.Serve(make_params(inference, example))
        live.Load(tmp_path, {"net/w/var": w})
        return live

    return Make
