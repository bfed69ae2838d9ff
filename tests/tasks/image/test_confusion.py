"""Scores for each class, and the picture of the confusion matrix."""

import numpy as np
import pytest

from lingo.tasks.image.confusion import ConfusionMetric


def test_scores_worked_out_by_hand():
    metric = ConfusionMetric(["cat", "big, dog", "eel", "unseen"])
    metric.Update([0, 0, 0], [0, 0, 1])
    metric.Update([1, 2], [1, 1])
    reports = metric.Reports()
    assert metric.value == pytest.approx((0.8 + 0.5 + 0) / 3)
    assert reports["classes.csv"].splitlines() == [
        "class,precision,recall,f1,pictures",
        "cat,1.0000,0.6667,0.8000,3",
        '"big, dog",0.3333,1.0000,0.5000,1',
        "eel,,0.0000,0.0000,1",
        "unseen,,,,0",
    ]
    assert reports["confusion.csv"].splitlines()[1:3] == ["cat,cat,2", 'cat,"big, dog",1']


def _Centre(picture, channel):
    """The row and column in the middle of what is strongly red (0) or blue (2)."""
    return np.argwhere(picture[..., channel].astype(int) - picture[..., 2 - channel] > 99).mean(0)


def test_a_mistake_is_drawn_in_the_row_of_its_truth():
    metric = ConfusionMetric(["a", "猫" * 100])
    metric.Update([0, 1], [1, 1])
    picture = metric.Reports()["confusion"]
    assert _Centre(picture, 2) - _Centre(picture, 0) == pytest.approx([32, 0], abs=1)


def test_of_many_classes_the_confused_ones_are_drawn():
    metric = ConfusionMetric([str(index) for index in range(5000)])
    metric.Update(range(5000), [*range(4999), 4000])
    picture = metric.Reports()["confusion"]
    assert max(picture.shape) < 1500
    assert _Centre(picture, 0)[0] > picture.shape[0] - 50


def test_class_names_stay_text_in_a_spreadsheet():
    metric = ConfusionMetric(["=SUM(A1)", "a\rb"])
    metric.Update([0], [1])
    reports = metric.Reports()
    assert reports["confusion.csv"] == 'truth,prediction,pictures\n\'=SUM(A1),"a\rb",1\n'
    assert reports["classes.csv"].split("\n")[1].startswith("'=SUM(A1),")
