"""Mixtures of experts: many feed-forward networks, of which each token uses two."""

from lingo.core.layers.experts.layer import TransformerShardedMoeLayer
from lingo.core.layers.experts.routing import CollectRouting, Routing, RoutingMetrics

__all__ = ["CollectRouting", "Routing", "RoutingMetrics", "TransformerShardedMoeLayer"]
