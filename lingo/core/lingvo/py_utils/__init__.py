"""The helpers that Lingvo keeps in `py_utils`. This module only re-exports."""

import tensorflow as tf

from lingo.core.base.initializers import (
    SKIP_LP_REGULARIZATION,
    DefaultParamInit,
    IsDefaultParamInit,
    WeightInit,
    WeightParams,
)
from lingo.core.base.random_streams import (
    GetGlobalStep,
    GetOrCreateGlobalStepVar,
    GlobalStepContext,
)
from lingo.core.base.shapes import GetShape, HasRank, HasShape
from lingo.core.base.tensors import ApplyPadding, SumSquared, WeightedMean
from lingo.core.base.updates import UpdateMovingAverage
from lingo.core.devices.tpu import ComputationShape, GetTpuDeviceAssignment, SetTpuDeviceAssignment
from lingo.core.layers.recurrent.cell import RNNCellStateInit
from lingo.core.model.optimizer.base import VarGrad
from lingo.core.params.nested_map import NestedMap
from lingo.core.runtime.loop import transient_tf_errors

Flatten, Pack, Transform = tf.nest.flatten, tf.nest.pack_sequence_as, tf.nest.map_structure
IsEagerMode = tf.compat.v1.executing_eagerly_outside_functions

__all__ = [
    "SKIP_LP_REGULARIZATION",
    "ApplyPadding",
    "ComputationShape",
    "DefaultParamInit",
    "Flatten",
    "GetGlobalStep",
    "GetOrCreateGlobalStepVar",
    "GetShape",
    "GetTpuDeviceAssignment",
    "GlobalStepContext",
    "HasRank",
    "HasShape",
    "IsDefaultParamInit",
    "IsEagerMode",
    "NestedMap",
    "Pack",
    "RNNCellStateInit",
    "SetTpuDeviceAssignment",
    "SumSquared",
    "Transform",
    "UpdateMovingAverage",
    "VarGrad",
    "WeightInit",
    "WeightParams",
    "WeightedMean",
    "transient_tf_errors",
]
