import numpy as np
import pytest

from lingo.core import base_model, cluster_factory, hyperparams, optimizer, task_scheduler


def TwoTasks(toy, **settings):
    p = base_model.MultiTaskModel.Params(name="multi", input=hyperparams.Params(), random_seed=1)
    for key, weight in (("b", 1), ("a", 3)):
        task = toy.Params()
        p.input.Define(key, task.input, "")
        p.task_params.Define(key, task.Set(input=None), "")
        p.task_probs.Define(key, weight, "")
    return p.Set(**settings)


def test_a_single_task_model_has_one_home_for_each_setting(toy):
    p = base_model.SingleTaskModel.Params(toy.Params())
    p.train.max_steps = 7
    assert p.task.train.max_steps == p.Instantiate().run_params.max_steps == 7
    p.input = toy.Params(batch_size=1).input
    with pytest.raises(hyperparams.ParamsError, match="both set, and differ"):
        p.Instantiate()


def test_variables_have_the_names_that_lingvo_gives_them(toy):
    p = TwoTasks(toy, **{"task_params.b.name": "", "train.ema_decay": 0.9})
    for _, task in p.task_params.IterParams():
        task.train.Set(optimizer=optimizer.Adam.Params(), ema_decay=0.9)  # Lingvo wants it twice.
    model = p.Instantiate()
    model.PrepareTraining()
    assert model.vars.Keys() == ["a.fc.b", "a.fc.w", "b.fc.b", "b.fc.w"]
    assert set(model.NetworkVariables() | model.TrainerVariables()) == {
        *("global_step", "beta1_power", "beta2_power", "beta1_power_1", "beta2_power_1"),
        *(
            f"{scope}/fc/{name}/var{slot}"
            for scope in ("a/toy", "b/b")
            for name in "wb"
            for slot in ("", "/Adam", "/Adam_1", "/ExponentialMovingAverage")
        ),
    }


def test_tasks_are_drawn_in_proportion_as_a_function_of_the_step(toy):
    model, again = TwoTasks(toy).Instantiate(), TwoTasks(toy).Instantiate()
    drawn = [model.SampleTaskName(step) for step in range(2000)]
    assert drawn.count("a") / 2000 == pytest.approx(0.75, abs=0.03)
    assert [again.SampleTaskName(step) for step in range(1950, 2000)] == drawn[1950:]


def test_round_robin(toy):
    turns = task_scheduler.RoundRobinScheduler.Params(tasks=["b", "a"])
    model = TwoTasks(toy, task_probs=hyperparams.Params(), task_schedule=turns).Instantiate()
    assert [model.SampleTask(step) for step in range(4)] == model.tasks * 2


@pytest.mark.parametrize("shared", [[], ["fc"]])
def test_a_step_of_one_task_moves_the_other_only_through_shared_layers(toy, shared):
    model = TwoTasks(toy, shared_layers=shared, **{"train.ema_decay": 0.9}).Instantiate()
    model.GetTask("b").TrainStep()
    change = -0.1 * toy.LossAndGradient(toy.start)[1] * len(shared)
    first = model.GetTask("a")
    np.testing.assert_allclose(toy.Read(first.theta), toy.start + change, atol=1e-6)
    with cluster_factory.SetEval(True):
        np.testing.assert_allclose(toy.Read(first.theta), toy.start + 0.9 * change, atol=1e-6)
    assert (first.global_step.numpy(), len(model.Weights())) == (1, 2 if shared else 4)


def test_each_tasks_state_for_a_shared_layer_is_saved(toy):
    p = TwoTasks(toy, shared_layers=["fc"])
    for _, task in p.task_params.IterParams():
        task.train.optimizer = optimizer.Adam.Params()
    model = p.Instantiate()
    model.PrepareTraining()
    assert len({var.ref() for var in model.TrainerVariables().values()}) == 1 + 2 * (2 + 2 * 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task_params.a.train.max_steps": 5}, "has no effect .* Set train.max_steps"),
        ({"task_params.a": 5}, "task_params.a must be a task's Params"),
        ({"task_probs.a": 0, "task_probs.b": 0}, "a weight above 0"),
        ({"task_schedule": task_scheduler.RoundRobinScheduler.Params(tasks=["a"])}, "not both"),
        ({"shared_layers": ["encoder"]}, r"shared_layers has \['encoder'\]"),
        ({"shared_layers": ["fc"], "task_params.b.random_seed": 2}, "params must be the same"),
    ],
)
def test_bad_params(toy, settings, message):
    with pytest.raises(hyperparams.ParamsError, match=message):
        TwoTasks(toy, **settings).Instantiate()


@pytest.mark.parametrize("group", ["task_params", "task_probs"])
def test_the_groups_must_name_the_same_tasks(toy, group):
    with pytest.raises(hyperparams.ParamsError, match="task_params has the tasks"):
        TwoTasks(toy).Delete(f"{group}.a").Instantiate()
