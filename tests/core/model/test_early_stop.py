import math

import pytest

from lingo.core import early_stop


@pytest.mark.parametrize("sign", [1, -1])
def test_only_a_finite_gain_beyond_the_tolerance_is_a_new_best(sign):
    p = early_stop.EarlyStop.Params(tolerance=0.5)
    p.metric_history.minimize = sign > 0
    stop = p.Instantiate()
    values = [math.nan, 5, 4.5, 4, 6, -math.inf]
    assert [stop.Update(step, sign * v) for step, v in enumerate(values)] == [0, 1, 0, 1, 0, 0]
    assert (stop.best_step, stop.best_value) == (3, sign * 4)


@pytest.mark.parametrize(
    ("settings", "first"), [({"window": 5}, 16), ({"window": 5, "min_steps": 30}, 30), ({}, None)]
)
def test_it_stops_once_the_best_is_a_window_ago(settings, first):
    stop = early_stop.EarlyStop.Params(**settings).Instantiate()
    assert not stop.ShouldStop(99)
    stop.Update(10, 1.0)
    assert next(filter(stop.ShouldStop, range(99)), None) == first
