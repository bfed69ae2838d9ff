"""Tasks and models: Lingvo's `base_model` module."""

from lingo.core.model.models import BaseModel, MultiTaskModel, SingleTaskModel
from lingo.core.model.task import BaseTask
from lingo.core.model.train_params import EvalParams, RunParams, TrainParams

__all__ = [
    "BaseModel",
    "BaseTask",
    "EvalParams",
    "MultiTaskModel",
    "RunParams",
    "SingleTaskModel",
    "TrainParams",
]
