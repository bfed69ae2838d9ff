"""The helpers that Lingvo keeps in `py_utils`. This module only re-exports."""

from lingo.core.base.initializers import (
    SKIP_LP_REGULARIZATION,
    DefaultParamInit,
    IsDefaultParamInit,
    WeightInit,
    WeightParams,
)
from lingo.core.base.random_streams import (
    Fork,
    GetGlobalStep,
    GetOrCreateGlobalStepVar,
    GlobalStepContext,
)
from lingo.core.base.shapes import GetShape, HasRank, HasShape
from lingo.core.base.tensors import ApplyPadding, SumSquared
from lingo.core.base.updates import ApplyUpdates, CollectUpdates, UpdateMovingAverage
from lingo.core.model.optimizer import VarGrad
from lingo.core.params.nested_map import Flatten, NestedMap, Pack, Transform

__all__ = [
    "SKIP_LP_REGULARIZATION",
    "ApplyPadding",
    "ApplyUpdates",
    "CollectUpdates",
    "DefaultParamInit",
    "Flatten",
    "Fork",
    "GetGlobalStep",
    "GetOrCreateGlobalStepVar",
    "GetShape",
    "GlobalStepContext",
    "HasRank",
    "HasShape",
    "IsDefaultParamInit",
    "NestedMap",
    "Pack",
    "SumSquared",
    "Transform",
    "UpdateMovingAverage",
    "VarGrad",
    "WeightInit",
    "WeightParams",
]
