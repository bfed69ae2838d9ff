"""Lingvo's options that lingo has no param for are refused, or ignored if they change nothing."""

import pkgutil

import pytest

from lingo.core import batch_major_attention, layers
from lingo.core.params import ParamsError, lingvo_options


def test_each_listed_option_belongs_to_a_class_that_lacks_it():
    for path, options in lingvo_options.Listed().items():
        owner = pkgutil.resolve_name(f"lingo.{path}")
        assert f"{owner.__module__}.{owner.__qualname__}" == f"lingo.{path}"
        in_force = lingvo_options.Of(getattr(owner, "Params", owner))
        assert not options.keys() - in_force.keys(), f"{path} has a param for these."


def test_a_refused_option_takes_only_its_default():
    p = layers.FCLayer.Params(apply_pruning=False)
    p.qdomain.default = None
    assert (p.apply_pruning, p.qdomain.default, p == layers.FCLayer.Params()) == (False, None, True)
    for key in ("apply_pruning", "qdomain.default", "qdomain"):
        with pytest.raises(ParamsError, match=f"FCLayer.{key} is a Lingvo option"):
            p.Set(**{key: 0.5})


def test_an_ignored_option_is_kept_but_not_recorded():
    default = layers.LayerNorm.Params()
    p = default.Copy().Set(use_fused_layernorm=True).FromText("use_defun : False")
    assert (p.Copy().use_fused_layernorm, p.use_defun) == (True, False)
    assert default.use_fused_layernorm is False
    assert p.ToText() == default.ToText()


def test_an_ignored_group_takes_any_value_under_its_own_names():
    p = batch_major_attention.MultiHeadedAttention.Params()
    p.activation_split_dims_mapping.bld = [0, -1, 1]
    with pytest.raises(ParamsError, match="no param other"):
        p.activation_split_dims_mapping.other = [0]
