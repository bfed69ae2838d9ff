"""Params, their text form and NestedMap. Public as `hyperparams`; imports no TensorFlow."""

from lingo.core.params.errors import ParamsError
from lingo.core.params.hints import (
    REQUIRED,
    Count,
    NonNegative,
    Positive,
    Probability,
    Range,
    Size,
)
from lingo.core.params.params import CopyFieldsTo, InstantiableParams, Params, UnusedParams

__all__ = [
    "REQUIRED",
    "CopyFieldsTo",
    "Count",
    "InstantiableParams",
    "NonNegative",
    "Params",
    "ParamsError",
    "Positive",
    "Probability",
    "Range",
    "Size",
    "UnusedParams",
]
