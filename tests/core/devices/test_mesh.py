"""Annotations and optimisers on a mesh of four logical CPUs."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.experimental import dtensor

from lingo.core import gshard_builder, layers, optimizer, py_utils
from lingo.core.base.layer import Weight
from lingo.core.devices import mesh as mesh_lib
from lingo.core.devices import sharding
from lingo.core.runtime.engines import sharded
from lingo.errors import UserError

VALUES = np.arange(24, dtype=np.float32).reshape(4, 6) / 9


@pytest.fixture(scope="module")
def mesh():
    p = gshard_builder.DenseBuilder.Params(device_mesh_shape=[2, 2])
    p.device_mesh = np.array([[3, 2], [1, 0]])
    return mesh_lib.Make(p, [f"/device:CPU:{index}" for index in range(4)])


def test_split_cuts_the_axes_that_divide_and_device_mesh_orders_the_devices(mesh):
    @tf.function(autograph=False)
    def Cut(x):
        with sharding.On(mesh):
            return sharding.Split(x, [0, 1])

    cut = Cut(mesh_lib.Put(VALUES[:, :5], sharding.Layout(mesh, [4, 5], None, "x")))
    pieces = {piece.device[-1]: piece for piece in dtensor.unpack(cut)}
    np.testing.assert_array_equal(pieces["3"], VALUES[:2, :5])
    np.testing.assert_array_equal(pieces["0"], VALUES[2:, :5])
    np.testing.assert_array_equal(mesh_lib.Gather(cut), VALUES[:, :5])


def test_dropout_draws_the_mask_of_one_device(mesh):
    layer = layers.DropoutLayer.Params(name="dropout", keep_prob=0.5).Instantiate()

    @tf.function(autograph=False)
    def Drop(x, is_on_mesh):
        scope = sharding.On(mesh) if is_on_mesh else contextlib.nullcontext()
        with scope, py_utils.GlobalStepContext(1):
            return sharding.Split(layer.FPropDefaultTheta(x), [0, 1])

    cut = mesh_lib.Put(VALUES, sharding.Layout(mesh, VALUES.shape, [0, 1], "x"))
    np.testing.assert_array_equal(mesh_lib.Gather(Drop(cut, True)), Drop(VALUES, False))


@pytest.mark.parametrize(
    "params",
    [
        optimizer.Momentum.Params(use_nesterov=True),
        optimizer.RMSProp.Params(),
        optimizer.Adagrad.Params(),
        optimizer.AdamW.Params(),
        optimizer.XLAShardingAdafactor.Params(min_dim_size_to_factor=4),
    ],
    ids=lambda params: params.name,
)
def test_an_optimiser_takes_the_steps_that_it_takes_on_one_device(mesh, params):
    def Train(scope, place):
        with scope():
            variable = tf.Variable(VALUES, name="w", split=[0, 1])
            rule = params.Instantiate()
            rule.Prepare([Weight("w", variable, True, (0, 1))])

        @tf.function(autograph=False)
        def Step(grad):
            with scope(), py_utils.GlobalStepContext(1):
                rule.Apply(0.1, [py_utils.VarGrad(variable, grad)])

        for grad in (VALUES + 1, 1 - VALUES):
            Step(place(grad))
        return [variable, *rule.state.values()]

    @contextlib.contextmanager
    def OnMesh():
        with tf.variable_creator_scope(mesh_lib.VariableCreator(mesh)), sharding.On(mesh):
            yield

    layout = sharding.Layout(mesh, VALUES.shape, [0, -1], "grad")
    got = Train(OnMesh, lambda grad: mesh_lib.Put(grad, layout))
    for ours, wanted in zip(got, Train(contextlib.nullcontext, tf.constant), strict=True):
        np.testing.assert_allclose(ours.numpy(), wanted.numpy(), atol=1e-6)
        assert dtensor.unpack(ours.read_value())[0].shape == [size // 2 for size in wanted.shape]


def test_a_slice_that_dtensor_would_crash_on_is_refused():
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [4, 6])
        x[:, None, :], x[..., None], x[:1]
        sharded._CheckSlices(graph)
        x[:, None]
        with pytest.raises(UserError, match="must name every axis"):
            sharded._CheckSlices(graph)
