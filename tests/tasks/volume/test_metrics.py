"""Scores and losses, against their formulas."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.spatial import distance

from lingo.tasks.volume import losses, metrics

SPACING = np.array([0.5, 1.0, 3.0])


def Box(*slices):
    solid = np.zeros([8, 8, 8], bool)
    solid[slices] = True
    return solid


def Surface(solid):
    padded = np.pad(solid, 1)
    inner = np.all([np.roll(padded, step, axis) for axis in range(3) for step in (1, -1)], axis=0)
    return np.argwhere(padded & ~inner) * SPACING


def test_scores_of_overlapping_boxes():
    scores = metrics.Score(Box(slice(0, 4)), Box(slice(3, 5)), SPACING)
    assert scores[:3] == pytest.approx([2 * 1 / (4 + 2), 1 / 4, 1 / 2])
    assert metrics.Score(Box(0, 0, 1), Box(0, 0, 3), SPACING) == (0, 0, 0, 6.0)


@pytest.mark.parametrize("seed", range(4))
def test_hausdorff_distance_against_all_pairs(seed):
    truth = Box(slice(1, 7), slice(0, 5), slice(2, 7))
    found = np.random.default_rng(seed).random([8, 8, 8]) < [0.02, 0.1, 0.5, 0.95][seed]
    pairs = distance.cdist(Surface(truth), Surface(found))
    expected = max(np.percentile(pairs.min(axis), 95) for axis in (0, 1))
    assert metrics.Score(truth, found, SPACING).hausdorff95 == pytest.approx(expected)


def test_a_missed_class_counts_and_an_absent_one_does_not():
    table, half = metrics.CaseTable([0, 4, 9]), Box(slice(0, 4)).astype(int)
    table.Update("right", half, half, SPACING)
    table.Update("missed", half + 1, half * 0 + 1, SPACING)
    figures = {name: metric.value for name, metric in table.Metrics().items()}
    assert (figures["dice_4"], figures["dice_9"]) == pytest.approx(((1 + 2 / 3) / 2, 0))
    assert figures["dice"] == pytest.approx(5 / 12)
    assert figures["hausdorff95_9"] == pytest.approx(np.linalg.norm(8 * SPACING))
    assert table.Reports()["cases.csv"].splitlines()[:3] == [
        "case,label,dice,sensitivity,precision,hausdorff95",
        "right,4,1.0000,1.0000,1.0000,0.0000",
        "right,9,,,,",
    ]


def test_the_overlay_shows_the_first_cases_and_the_worst_of_the_rest():
    gallery, image, truth = metrics.Gallery(), np.zeros([8, 8, 8]), Box(slice(0, 4)).astype(int)
    for dice in (0.1, 0.9, 0.9, 0.8, 0.2, 0.7):
        gallery.Offer("é", dice, image, truth, truth * (dice > 0.5), np.ones(3))
    tiles = gallery.Pictures()["overlay"].reshape(4, -1, 6, 200, 3).astype(int)
    is_red = (tiles[..., 0] > tiles[..., 1] + 50).any(axis=(1, 3))
    assert is_red.tolist() == [[True, is_found] * 3 for is_found in (False, True, True, False)]


def test_losses_leave_out_voxels_without_a_class():
    probs = np.array([[0.5, 0.3, 0.2], [0.1, 0.8, 0.1], [0.2, 0.2, 0.6], [0.1, 0.1, 0.8]], "f")
    truth = tf.one_hot([0, 1, 1, 255], 3)
    assert losses.CrossEntropy(np.log(probs), truth).numpy() == pytest.approx(
        -np.log([0.5, 0.8, 0.2]).mean()
    )
    dice = (2 * 1.0 + 1) / (1.3 + 2 + 1), 1 / (0.9 + 1)
    assert losses.SoftDice(probs, truth).numpy() == pytest.approx(1 - dice[0])
    both = losses.SoftDice(probs, truth, with_absent=True)
    assert both.numpy() == pytest.approx(1 - np.mean(dice))
    assert losses.CrossEntropy(np.log(probs), 0 * truth) == losses.SoftDice(probs, 0 * truth) == 0


def test_a_small_class_weighs_as_much_as_its_least_share():
    classes = [0] * 199 + [1]
    log_probs = np.log([[0.9, 0.1]] * 200, dtype="f")
    loss = losses.CrossEntropy(log_probs, tf.one_hot(classes, 2), least_share=0.05)
    assert loss.numpy() == pytest.approx(-(199 * np.log(0.9) + 10 * np.log(0.1)) / 209, rel=1e-5)


def test_a_cases_name_stays_text_in_a_spreadsheet():
    table, labels = metrics.CaseTable([0, -1]), np.ones([2, 2, 2], int)
    table.Update("@case", labels, labels, np.ones(3))
    assert table.Reports()["cases.csv"].splitlines()[1].startswith("'@case,-1,1.0000,")
