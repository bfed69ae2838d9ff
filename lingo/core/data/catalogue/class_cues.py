"""Measures whether a cue tells classes apart, so that no default throws it away.

A cue is one number for each example, such as a picture's brightness or a recording's loudness.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence

import numpy as np

from lingo.core.data.catalogue.examples import Examples

_MAX_PER_CLASS, _MAX_CLASSES, _MAX_IN_ALL = 40, 150, 1200
_MIN_RELIABLE = 8  # A class of fewer examples says little about its own mean and variance.
_TINY = 1e-3


def SampleClasses(examples: Examples, fewest: int = 1) -> list[Examples]:
    """Returns a sample of each class that has at least `fewest` examples.

    The list is empty if fewer than two classes have that many. Of over `_MAX_CLASSES`, the small
    classes are the first to be left out.
    """
    members = collections.defaultdict(list)
    for index, example in enumerate(examples):
        members[example.label].append(index)
    classes = [indices for _, indices in sorted(members.items()) if len(indices) >= fewest]
    classes.sort(key=lambda indices: -min(len(indices), _MIN_RELIABLE))
    classes = classes[:_MAX_CLASSES] if len(classes) > 1 else []
    size = min(_MAX_PER_CLASS, _MAX_IN_ALL // max(len(classes), 1))
    return [examples.Take(indices).Sample(size) for indices in classes]


def SmallSampleMargin(samples: Sequence[Examples]) -> np.ndarray:
    """Returns `[classes, classes]` margins to add to a threshold on `Distances`.

    A margin is two standard errors of the distance. Only small classes contribute to it.
    """
    squared_errors = np.array([1 / len(x) if len(x) < _MIN_RELIABLE else 0 for x in samples])
    return np.asarray(2 * np.sqrt(squared_errors[:, None] + squared_errors))


def Distances(classes: Sequence[np.ndarray], noise: float = _TINY) -> np.ndarray:
    """`[classes, classes, cues]`: how far the classes' means are apart, in standard deviations.

    Args:
        classes: The `[examples, cues]` of each class.
        noise: Each cue is taken to vary by this much as well.
    """
    means = np.stack([cues.mean(axis=0) for cues in classes])
    variances = np.stack([cues.var(axis=0, ddof=min(len(cues) - 1, 1)) for cues in classes])
    # A few examples may be alike by chance, so a small class varies at least as the usual one does.
    counts = np.array([len(cues) for cues in classes])
    if counts.max() > 1:
        pooled = np.average(variances, axis=0, weights=counts - 1)
    else:  # Nothing shows how a class varies, so any difference may be what tells two apart.
        pooled = np.zeros(means.shape[1])
    variances = np.where(counts[:, None] < _MIN_RELIABLE, np.maximum(variances, pooled), variances)
    variances += noise**2 + _TINY**2
    return np.asarray(
        np.abs(means[:, None] - means) / np.sqrt((variances[:, None] + variances) / 2)
    )
