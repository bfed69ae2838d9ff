"""The classes and limits of Waymo's benchmark."""

from __future__ import annotations

from lingo.tasks.car.evaluation_metadata import EvaluationMetadata

__all__ = ["WaymoMetadata"]


class WaymoMetadata(EvaluationMetadata):
    """Vehicles, pedestrians and cyclists, at two levels."""

    def ClassNames(self) -> list[str]:
        return ["Unknown", "Vehicle", "Pedestrian", "Sign", "Cyclist"]

    def IoUThresholds(self) -> dict[str, float]:
        return {"Vehicle": 0.7, "Pedestrian": 0.5, "Cyclist": 0.5}

    def DifficultyLevels(self) -> dict[str, int]:
        return {"LEVEL_1": 1, "LEVEL_2": 2}

    def NumberOfPrecisionRecallPoints(self) -> int:
        return 100  # These are steps, so the curve has 101 points.

    def DistanceBinWidth(self) -> float:
        return 5.0

    def MaximumNumberOfPoints(self) -> float:
        return 30000.0  # The last bin of the breakdown ends here. Scans are not limited.
