"""XLA: for a whole block, or for the runs of element-wise maths between matrix products.

On a CPU, TensorFlow's products and convolutions are faster than XLA's, and XLA's fused loops are
faster than TensorFlow's one pass over memory for each op. So a training step uses each for what it
is good at, unless `jit_compile` hands a whole block to XLA.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, NoReturn, ParamSpec, TypeVar

import tensorflow as tf

from lingo.core import contexts
from lingo.core.base import summaries, updates
from lingo.core.base.accumulator import Accumulator
from lingo.core.devices import sharding
from lingo.errors import UserError

_T = TypeVar("_T")
_P = ParamSpec("_P")

PYTHON_OPS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
"""The ops that call Python, and so run only in the process that made them."""

_MIN_FUSED_SIZE = 1 << 14  # Below this, a kernel takes longer to compile than a run will save.
_MAX_AHEAD_SIZE = 1 << 25  # Larger inputs would cost too much memory to compile ahead.
_KERNEL = "LingoFusedKernel"  # What a gradient tape knows a `Kernel` as.

_is_fusing = contextvars.ContextVar("fusing", default=False)
_is_portable = contextvars.ContextVar("portable", default=False)
_is_exporting = contextvars.ContextVar("exporting", default=False)
_compiles_steps = contextvars.ContextVar("compiles_steps", default=False)
_compiler: contextvars.ContextVar[futures.Executor | None] = contextvars.ContextVar(
    "compiler", default=None
)


def Portable(is_on: bool) -> contextlib.AbstractContextManager[object]:
    """Within it, layers choose ops that ONNX has over those that are fastest to train with."""
    return contexts.Setting(_is_portable, is_on)


def IsPortable() -> bool:
    return _is_portable.get()


def Exporting(is_on: bool) -> contextlib.AbstractContextManager[object]:
    """Within it, layers are traced for other machines, and so make no allowance for this CPU."""
    return contexts.Setting(_is_exporting, is_on)


def IsExporting() -> bool:
    return _is_exporting.get()


def CompilingSteps() -> contextlib.AbstractContextManager[object]:
    """Within it, a stack's like layers share one trace of a decoding step, which XLA compiles.

    Most of a step's ops are so small that starting them costs more than their arithmetic. Each new
    shape is compiled again, so this is for large models. They must have no dropout or LoRA.
    """
    return contexts.Setting(_compiles_steps, True)


def CompilesSteps() -> bool:
    return _compiles_steps.get()


def IsCompiling() -> bool:
    """Whether XLA will compile the ops that are being made."""
    return bool(tf.__internal__.get_enclosing_xla_context())


def Compiled(fn: Callable[[], _T], accumulators: Sequence[Accumulator] = ()) -> _T:
    """`fn()`, as one XLA computation. Eagerly it is just run, as each call would compile anew.

    `fn` may close over anything, and return any nest. The moving averages and summaries that
    it asks for, and the `accumulators` that it sets, take effect as usual.
    """
    if tf.executing_eagerly() or IsCompiling():
        return fn()
    result: _T = Shared(fn, accumulators, jit_compile=True)()
    return result


def Shared(
    fn: Callable[..., Any],
    accumulators: Sequence[Accumulator] = (),
    jit_compile: bool = False,
    inline: bool = True,
) -> Callable[..., Any]:
    """`fn`, traced once for each shape of its tensors however often a graph calls it.

    It takes and returns any nests, whose other leaves must be the same in every call. Its effects
    are as for `Compiled`. Without `inline`, TensorFlow also optimises each trace only once.
    """
    attributes = None if inline else {"_noinline": True}
    traces: dict[tuple[tf.TensorSpec, ...], tuple[Any, list[Any]]] = {}

    def Function(given: Any) -> tuple[Any, list[Any]]:
        traced: list[Any] = []

        def Run(*tensors: tf.Tensor) -> list[tf.Tensor]:
            args, totals = _WithTensors(given, tensors)
            for accumulator, total in zip(accumulators, totals, strict=True):
                accumulator.SetValue(total)
            with updates.CollectUpdates() as asked, summaries.CollectInFunction() as shown:
                result = fn(*args)
            totals = [accumulator.GetValue() for accumulator in accumulators]
            traced[:] = [asked, (result, [update.value for update in asked], totals, shown)]
            return _Tensors(traced[1])

        # Only calling it, and not `get_concrete_function`, lets `IsCompiling` know.
        function = tf.function(
            Run,
            jit_compile=jit_compile or None,
            autograph=False,
            experimental_attributes=attributes,
        )
        return function, traced

    def Call(*args: Any) -> Any:
        if tf.executing_eagerly():
            return fn(*args)
        given = args, [accumulator.GetValue() for accumulator in accumulators]
        specs = tuple(tf.TensorSpec(x.shape, x.dtype) for x in _Tensors(given))
        if specs not in traces:
            traces[specs] = Function(given)
        function, traced = traces[specs]
        outputs = function(*_Tensors(given))
        asked, like = traced
        result, values, totals, shown = _WithTensors(like, outputs)
        for update, value in zip(asked, values, strict=True):
            updates.UpdateMovingAverage(update.variable, value, update.decay)
        for accumulator, total in zip(accumulators, totals, strict=True):
            accumulator.SetValue(total)
        for tag, value in shown.items():
            summaries.Add(tag, value)
        return result

    return Call


def _Tensors(nest: Any) -> list[tf.Tensor]:
    return [leaf for leaf in tf.nest.flatten(nest) if isinstance(leaf, tf.Tensor)]


def _WithTensors(nest: Any, tensors: Sequence[tf.Tensor]) -> Any:
    rest = iter(tensors)
    return tf.nest.map_structure(lambda x: next(rest) if isinstance(x, tf.Tensor) else x, nest)


def Fusing(enabled: bool = True) -> contextlib.AbstractContextManager[object]:
    """Lets layers use fused kernels with hand-written gradients, which are of first order only."""
    return contexts.Setting(_is_fusing, enabled)


def IsFusing() -> bool:
    """Whether the caller needs only first derivatives, so that layers may take such short cuts."""
    return _is_fusing.get()


def ShouldFuse(x: tf.Tensor | tf.TensorSpec) -> bool:
    """Whether a fused kernel pays for `x`. Each new shape would compile it again."""
    if not _is_fusing.get() or tf.executing_eagerly() or IsCompiling() or sharding.IsOnMesh():
        return False
    return (x.shape.num_elements() or 0) >= _MIN_FUSED_SIZE


def Kernel(fn: Callable[_P, _T]) -> Callable[_P, _T]:
    """Decorates a function of tensors to run as one fused loop, compiled once for each shape.

    It has no gradient: call it within a `CustomGradient`.
    """
    compiled = tf.function(fn, jit_compile=True, autograph=False)

    @functools.wraps(fn)
    def Run(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        # If a tape watched its inputs, the function would also return all its intermediate values.
        stopped = tf.nest.map_structure(
            lambda x: tf.stop_gradient(x) if tf.is_tensor(x) else x, args
        )
        traces, compiler = compiled.experimental_get_tracing_count(), _compiler.get()
        result: _T = compiled(*stopped, **kwargs)
        if compiler and compiled.experimental_get_tracing_count() > traces:
            compiler.submit(_Compile, compiled.get_concrete_function(*stopped, **kwargs))
        RefuseGradient(result, args)
        return result

    return Run


def OptimizationBarrier(nest: _T) -> _T:
    """Under XLA, has all these tensors computed and written to memory before any is used.

    XLA would otherwise fuse the ops that make them into every loop that reads them, and does not
    always vectorise a loop that has grown so.
    """
    from tensorflow.compiler.tf2xla.ops import gen_xla_ops  # The op has no public name.

    stored = gen_xla_ops.xla_optimization_barrier(tf.nest.flatten(nest))
    result: _T = tf.nest.pack_sequence_as(nest, stored)
    return result


@contextlib.contextmanager
def CompilingAhead() -> Iterator[None]:
    """Has another thread compile each `Kernel` that is traced within, while tracing goes on.

    Tracing keeps only one core busy. A step that needs a kernel too soon waits for it.
    """
    compiler = futures.ThreadPoolExecutor(1, "lingo-compiler")
    try:
        with contexts.Setting(_compiler, compiler):
            yield
    finally:
        compiler.shutdown(wait=False)


def _Compile(kernel: Any) -> None:
    """Runs a traced kernel on zeros. If that fails, the step itself compiles it and says why."""
    signature = kernel.structured_input_signature
    specs = [x for x in tf.nest.flatten(signature) if isinstance(x, tf.TensorSpec)]
    sizes = [spec.shape.num_elements() for spec in specs]
    if kernel.captured_inputs:  # It might change a variable.
        return
    if None in sizes or sum(sizes) > _MAX_AHEAD_SIZE:
        return
    args, kwargs = tf.nest.map_structure(
        lambda x: tf.zeros(x.shape, x.dtype) if isinstance(x, tf.TensorSpec) else x, signature
    )
    # What XLA compiles for an eager call is not found by a call from a graph.
    caller = tf.function(lambda *args, **kwargs: kernel(*args, **kwargs), autograph=False)
    caller.get_concrete_function(*args, **kwargs)(*args, **kwargs)


def RefuseGradient(results: Any, inputs: Any) -> None:
    """Makes a gradient from `results` to `inputs` an error, where it would silently be zero."""
    tensors = [x for x in tf.nest.flatten(inputs) if tf.is_tensor(x)]
    tf.__internal__.record_gradient(_KERNEL, tensors, (), tf.nest.flatten(results))  # Adds no op.


def _RaiseForGradient(*_: Any) -> NoReturn:
    raise UserError(
        "The loss has a gradient in it, which fused kernels cannot differentiate again. Set "
        "task.train.fuse_kernels to False."
    )


tf.RegisterGradient(_KERNEL)(_RaiseForGradient)


def CustomGradient(fn: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """`tf.custom_gradient`, with the gradient's ops named after their layer, for the profiler.

    The gradient function gets dense tensors or None, and `variables=` if `fn` closes over any.
    """

    def Scoped(*args: tf.Tensor) -> tuple[Any, Callable[..., Any]]:
        scope = tf.get_current_name_scope()
        result, gradient = fn(*args)

        def Gradient(*incoming: Any, **variables: Any) -> Any:
            with tf.name_scope(f"gradient_tape/{scope}/"):
                dense = (None if dy is None else tf.convert_to_tensor(dy) for dy in incoming)
                return gradient(*dense, **variables)

        return result, Gradient

    wrapped: Callable[..., Any] = tf.custom_gradient(Scoped)
    return wrapped


def Fused(fn: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """Decorates `fn(*tensors, **options)`, a run of element-wise maths and small sums.

    Where `ShouldFuse` holds for the first tensor, it is one kernel, and its gradient another, which
    computes it again and so needs only the inputs kept. Arguments may be None.
    """
    forward = Kernel(fn)

    @Kernel
    def Backward(args: list[Any], gradient: tf.Tensor, **options: Any) -> list[Any]:
        floats = [x for x in args if x is not None and x.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(floats)
            result = fn(*args, **options)
        return list(tape.gradient(result, floats, gradient, "zero"))

    @functools.wraps(fn)
    def Run(*given: Any, **options: Any) -> tf.Tensor:
        args = [None if x is None else tf.convert_to_tensor(x) for x in given]
        if not ShouldFuse(args[0]):
            return fn(*args, **options)

        @CustomGradient
        def Call(*floats: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
            return forward(*args, **options), lambda dy: Backward(args, dy, **options)

        return Call(*(x for x in args if x is not None and x.dtype.is_floating))

    return Run
