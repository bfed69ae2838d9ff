"""The trainer on a 2x2 mesh of logical CPUs, against the same run on one device."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.experimental import dtensor

from lingo import model_registry
from lingo.core import checkpointer
from lingo.core.runtime import engines

MODEL = "lm.synthetic_packed_input.MoELmTiny"
MESH = ["--cpu_devices=4", "task.builder.device_mesh_shape:[2,2]"]
SGD = [
    "task.train.optimizer.cls:type/lingo.core.optimizer/SGD",
    "task.train.learning_rate:0.3",
    "task.builder.capacity_factor:1.5",
    "input.batch_size:4",
    "input.seq_len:16",
]


@pytest.fixture(scope="module")
def runs(new_run):
    one, mesh = new_run(MODEL), new_run(MODEL)
    one.outcome, mesh.outcome = one("--max_steps=20", *SGD), mesh("--max_steps=20", *SGD, *MESH)
    return one, mesh


@pytest.mark.slow
def test_twenty_steps_give_the_weights_of_one_device(runs):
    one, mesh = runs
    mesh.outcome.Says("as a 2x2 mesh with 26% of the weights on each, for 1 replica")
    assert max(mesh.Column("moe_dropped")) > 0.1
    wanted, got, start = one.Tensors(), mesh.Tensors(), one.Tensors(0)
    assert got.keys() == wanted.keys()
    for name in (name for name in wanted if name.endswith("/var")):
        assert np.abs(wanted[name] - start[name]).max() > 1e-4, name
        np.testing.assert_allclose(got[name], wanted[name], rtol=0, atol=1e-5, err_msg=name)
    assert mesh.outcome.result["eval_dev"] == pytest.approx(one.outcome.result["eval_dev"], 1e-4)


def Build(shape, **settings):
    p = model_registry.GetParams(MODEL, "Train").Set(**settings)
    p.task.builder.device_mesh_shape = shape
    p.cluster.Set(mode="sync", job="trainer_client").worker.cpus_per_replica = int(np.prod(shape))
    engine = engines.For(p.cluster.Instantiate(), p)
    model = engine.Build(p)
    engine.Prepare(model)
    return model


def test_each_device_holds_only_its_shard():
    model = Build([2, 2], **{"task.train.ema_decay": 0.9})
    variables = model.NetworkVariables() | model.TrainerVariables()
    for name, rows, columns in (("001/moe/moe/wi", 0, 2), ("003/dense_relu_dense/w/wo", 1, 0)):
        for slot in ("", "/Adam", "/Adam_1", "/ExponentialMovingAverage"):
            variable = variables[f"transformer/decoder/layer_{name}/var{slot}"]
            whole = np.random.default_rng(0).random(variable.shape, np.float32)
            variable.assign(whole)
            for index, piece in enumerate(dtensor.unpack(variable.read_value())):
                assert piece.device.endswith(f"CPU:{index}")
                half = np.split(whole, 2, rows)[index // 2]
                np.testing.assert_array_equal(piece, np.split(half, 2, columns)[index % 2])


@pytest.mark.slow
def test_a_checkpoint_does_not_depend_on_the_mesh(tmp_path):
    def Values(model):
        variables = model.NetworkVariables() | model.TrainerVariables()
        return {name: variable.numpy().tobytes() for name, variable in variables.items()}

    model = Build([1, 1])
    wanted = Values(model)
    for seed, shape in enumerate(([2, 2], [1, 1]), 1):
        prefix = checkpointer.Checkpointer(tmp_path / str(seed), model).Save()
        tf.random.set_seed(seed)
        model = Build(shape)
        assert Values(model) != wanted
        checkpointer.Checkpointer(tmp_path, model).RestoreFromPath(checkpoint_path=prefix)
        assert Values(model) == wanted


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (MESH[1:], "device_mesh_shape [2, 2] needs 4 devices, but this run has 1"),
        (
            ["--cpu_devices=3", "task.builder.device_mesh_shape:[1,3]"],
            "embedding/var, of shape [32, 32], cannot be split [-1, 1] over the mesh [1, 3]: 32 is",
        ),
        ([MESH[0], "task.builder.device_mesh_shape:[4]"], "which has no axis 1"),
        ([*MESH, "task.builder.mh_wi_split:[1,1]"], "a mesh axis of its own"),
        ([*MESH, "task.builder.device_mesh:[[0,1],[2,2]]"], "each number from 0 to 3 once"),
        ([*MESH, "task.jit_compile:True"], "jit_compile does not work on a mesh"),
    ],
)
def test_a_mesh_that_does_not_fit_is_named(new_run, words, message):
    new_run(MODEL)(*words, status=2).Says(message)


def test_a_model_for_a_mesh_is_sized_without_one(main):
    outcome = main("--model=lm.synthetic_packed_input.DenseLm8B2x2", "--mode=inspect_model")
    layer = 4 * 8192 * 128 * 128 + 3 * 8192 * 65536 + 2 * 8192 + 128 * 32
    assert f"total #params: {4 * layer + 32000 * 8192 + 8192:,}" in outcome.out


@pytest.mark.slow
def test_a_mesh_is_timed_but_not_profiled(new_run):
    run = new_run(MODEL)
    result = run("--mode=benchmark", "--max_steps=1", *SGD, *MESH).result
    assert result["step_ms"] > 0
    assert result["flops_per_step"] is result["matmul_share"] is None
    run("--mode=profile", *SGD, *MESH, status=2).Says("on a mesh", "--mode=benchmark")
    assert not run.path.exists()
