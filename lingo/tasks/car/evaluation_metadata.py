"""What a benchmark scores, and how its breakdowns are binned."""

from __future__ import annotations

import abc
import math

__all__ = ["EvaluationMetadata"]


class EvaluationMetadata(abc.ABC):
    """Override a method of a benchmark's subclass to score other classes or thresholds."""

    @abc.abstractmethod
    def ClassNames(self) -> list[str]:
        """The name of each label."""

    @abc.abstractmethod
    def IoUThresholds(self) -> dict[str, float]:
        """The classes that are scored, with the overlap that a detection needs."""

    @abc.abstractmethod
    def DifficultyLevels(self) -> dict[str, int]:
        """The number by which `groundtruth_difficulties` gives each difficulty."""

    @abc.abstractmethod
    def NumberOfPrecisionRecallPoints(self) -> int:
        """The number of steps of recall in a curve. The curve has one more point, at recall 0."""

    def NumClasses(self) -> int:
        return len(self.ClassNames())

    def LabelMap(self) -> dict[int, str]:
        return dict(enumerate(self.ClassNames()))

    def EvalClassIndices(self) -> list[int]:
        """The labels that are scored."""
        return [self.ClassNames().index(name) for name in self.IoUThresholds()]

    def MaximumDistance(self) -> float:
        return 80.0

    def DistanceBinWidth(self) -> float:
        return 10.0

    def MaximumNumberOfPoints(self) -> float:
        """The upper edge of the last bin, in the breakdown by the number of points in a box."""
        return 3000.0

    def NumberOfPointsBins(self) -> int:
        return 20

    def MaximumRotation(self) -> float:
        return math.pi

    def NumberOfRotationBins(self) -> int:
        return 10
