"""The clauses that check a layer's `FPropMeta`, its bfloat16 form and its params' text."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from lingo.core.base.tshape import Shape
from lingo.core.params.nested_map import NestedMap
from lingo.core.testing.contract.layer_under_test import LayerUnderTest, Leaves, Tensors
from lingo.core.testing.contract.verdicts import AssertSame, NotApplicable, ToArrays, Violation

# bfloat16 keeps 8 bits, so each rounding is up to 0.4%, and a deep layer makes dozens.
_BFLOAT16_TOLERANCE = 0.05


def Meta(subject: LayerUnderTest) -> None:
    """`FPropMeta` gives the real shapes, and the same cost for symbolic sizes as for numbers."""
    example = subject.example
    if example.call != "FProp" and not example.meta:
        raise NotApplicable("the example calls something other than FProp, and has no meta")
    real = [list(x.shape) for key, x in subject.evaluated.items() if key.startswith("output")]
    sizes = {name: example.Size(name) for name in subject.named_axes}
    numeric = _AskMeta(subject, {key: x.shape for key, x in subject.inputs.items()})
    symbolic = _AskMeta(subject, {key: spec.axes for key, spec in subject.specs.items()})
    for kind, meta in (("numeric", numeric), ("symbolic", symbolic)):
        shapes = [list(shape.Subs(sizes)) for _, shape in Leaves(meta.out_shapes, "")]
        if shapes != real:
            raise Violation(f"for {kind} sizes FPropMeta gives {shapes}, but outputs are {real}.")
    flops = symbolic.flops
    if hasattr(flops, "subs"):
        flops = flops.subs({symbol: sizes.get(symbol.name) for symbol in flops.free_symbols})
    if not (numeric.flops >= 0 and np.isclose(float(flops), float(numeric.flops))):
        raise Violation(f"flops is {numeric.flops} for {sizes}, but {symbolic.flops} in symbols.")


def _AskMeta(subject: LayerUnderTest, dims: Tensors) -> NestedMap:
    """Calls `FPropMeta`, or the example's `meta`, for inputs of the shapes `dims`."""
    args, kwargs = subject.Arguments(dims, Shape)
    ask = subject.example.meta or subject.params.cls.FPropMeta
    try:
        meta: NestedMap = ask(subject.params.Copy(), *args, **kwargs)
    except NotImplementedError as error:
        raise NotApplicable(str(error).rstrip(".")) from None
    return meta


def Bfloat16(subject: LayerUnderTest) -> None:
    """With `fprop_dtype` bfloat16, each float output is within 5% of its float32 self, in norm."""
    expected = subject.expected
    floats = [key for key, output in expected.items() if output.dtype.kind == "f"]
    if not floats:
        raise NotApplicable("no output is a float")
    layer = subject.Rebuild(subject.params.Copy().Set(fprop_dtype=tf.bfloat16))
    actual = ToArrays(subject.CallInBothModes(subject.inputs, layer=layer))
    for key in floats:
        got, wanted = actual[key].astype(np.float64), expected[key].astype(np.float64)
        error, norm = np.linalg.norm(got - wanted), np.linalg.norm(wanted)
        # The floor is for an output near zero, such as a mean, whose error is that of its terms.
        if not error <= _BFLOAT16_TOLERANCE * max(norm, 0.1 * wanted.size**0.5):
            raise Violation(f"in bfloat16, {key} is off by {error:.3g}, in a norm of {norm:.3g}.")


def Text(subject: LayerUnderTest) -> None:
    """Params survive `ToText` and `FromText`, and then build a layer with the same outputs."""
    # A line that holds a lambda or a local function is skipped, and then no outputs are compared.
    params = subject.params
    lines = params.ToText().splitlines()
    read = [line for line in lines if not line.startswith("cls ")]  # The top class is given.
    unrestorable = [line for line in read if "<lambda>" in line or "<locals>" in line]
    if any(".cls : " in line for line in unrestorable):
        raise NotApplicable("text cannot name a class that is defined within a function")
    kept = [line for line in lines if line not in unrestorable]
    restored = params.cls.Params().FromText("\n".join(kept))
    if lost := sorted(set(kept) - set(restored.ToText().splitlines())):
        raise Violation(f"read back from text, the params no longer say {'; '.join(lost)}.")
    if not unrestorable:
        actual = subject.CallInBothModes(subject.inputs, layer=subject.Rebuild(restored))
        AssertSame(actual, subject.expected, "with params read back from text")
