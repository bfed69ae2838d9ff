import math

import pytest

from lingo.core import metrics


def test_a_batch_of_no_weight_leaves_the_mean_alone():
    mean = metrics.AverageMetric()
    mean.Update(math.nan, 0)
    assert mean.value == 0
    mean.Update(3, 2)
    assert (mean.value, mean.total_weight) == (3, 2)
    with pytest.raises(ValueError, match="negative"):
        mean.Update(1, -1)
