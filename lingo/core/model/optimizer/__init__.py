"""Optimisers."""

from lingo.core.model.optimizer.adafactor import XLAShardingAdafactor
from lingo.core.model.optimizer.base import Base
from lingo.core.model.optimizer.composite import CompositeOptimizer
from lingo.core.model.optimizer.muon import Muon
from lingo.core.model.optimizer.standard import SGD, Adagrad, Adam, AdamW, Momentum, RMSProp

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Base",
    "CompositeOptimizer",
    "Momentum",
    "Muon",
    "RMSProp",
    "XLAShardingAdafactor",
]
