"""Measures whether a cue tells classes apart, so that no default throws it away.

A cue is one number for each example, such as a picture's brightness or a recording's loudness.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence

import numpy as np

from lingo.core.data.catalogue.examples import Examples

_MOST_IN_CLASS, _MOST_CLASSES, _MOST_IN_ALL = 40, 150, 1200
_RELIABLE = 8  # A class of fewer examples says little about its own mean and variance.
_TINY = 1e-3


def SampleClasses(examples: Examples, fewest: int = 1) -> list[Examples]:
    """A fair sample of each label that has `fewest` examples, or nothing unless two have."""
    members = collections.defaultdict(list)
    for index, example in enumerate(examples):
        members[example.label].append(index)
    classes = [own for _, own in sorted(members.items()) if len(own) >= fewest]
    classes.sort(key=lambda own: -min(len(own), _RELIABLE))
    classes = classes[:_MOST_CLASSES] if len(classes) > 1 else []
    size = min(_MOST_IN_CLASS, _MOST_IN_ALL // max(len(classes), 1))
    return [examples.Take(own).Sample(size) for own in classes]


def Doubt(samples: Sequence[Examples]) -> np.ndarray:
    """`[classes, classes]`: how much further off a small class must be: two standard errors."""
    errors = np.array([1 / len(x) if len(x) < _RELIABLE else 0 for x in samples])
    return np.asarray(2 * np.sqrt(errors[:, None] + errors))


def Distances(classes: Sequence[np.ndarray], noise: float = _TINY) -> np.ndarray:
    """`[classes, classes, cues]`: how far the classes' means are apart, in standard deviations.

    Args:
        classes: For each, `[examples, cues]`.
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
    variances = np.where(counts[:, None] < _RELIABLE, np.maximum(variances, pooled), variances)
    variances += noise**2 + _TINY**2
    return np.asarray(
        np.abs(means[:, None] - means) / np.sqrt((variances[:, None] + variances) / 2)
    )
