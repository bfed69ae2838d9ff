import pytest
import tensorflow as tf

from lingo.core.runtime import benchmark_flops


def _Total(fn):
    return sum(benchmark_flops.Count(fn).values())


def _Ones(*shape):
    return tf.ones(shape)


@pytest.mark.parametrize(
    ("product", "shapes", "multiply_adds"),
    [
        (tf.matmul, [(2, 3), (3, 5)], 2 * 3 * 5),
        (lambda a, b: tf.matmul(a, b, transpose_a=True), [(3, 2), (3, 5)], 2 * 3 * 5),
        (lambda a, b: tf.matmul(a, b, adjoint_a=True), [(7, 3, 2), (7, 3, 5)], 7 * 2 * 3 * 5),
        (lambda a, b: tf.einsum("...nh,nhd->...d", a, b), [(7, 2, 3), (2, 3, 5)], 7 * 2 * 3 * 5),
        (lambda x, w: tf.nn.conv2d(x, w, 2, "SAME"), [(2, 8, 8, 3), (3, 3, 3, 5)], 32 * 27 * 5),
        (
            lambda x, w: tf.nn.depthwise_conv2d(x, w, [1] * 4, "VALID"),
            [(1, 4, 4, 3), (2, 2, 3, 2)],
            9 * 4 * 6,
        ),
        (
            lambda x, w: tf.nn.conv3d(x, w, [1] * 5, "VALID"),
            [(1, 3, 3, 3, 2), (2, 2, 2, 2, 5)],
            8 * 16 * 5,
        ),
    ],
)
def test_a_product_and_each_gradient_cost_the_same(product, shapes, multiply_adds):
    def Step():
        operands = [tf.ones(shape) for shape in shapes]
        with tf.GradientTape() as tape:
            tape.watch(operands)
            result = product(*operands)
        return result, tape.gradient(result, operands)

    assert _Total(Step) == 3 * 2 * multiply_adds


def test_loops_branches_and_sizes_count_as_they_run():
    turns = tf.Variable(4)

    def Step():
        def Body(i, total):
            rows = tf.ones([i + 1, 3])
            added = tf.cond(i > 0, lambda: tf.reduce_sum(rows @ _Ones(3, 5)), lambda: 0.0)
            return i + 1, total + added

        return tf.while_loop(lambda i, _: i < turns, Body, (0, 0.0))

    assert _Total(Step) == 2 * (2 + 3 + 4) * 3 * 5


def test_products_within_xla_count_though_it_is_traced_already():
    kernel = tf.function(lambda x: x @ x, jit_compile=True, autograph=False)
    kernel(_Ones(3, 3))
    assert _Total(lambda: kernel(kernel(_Ones(3, 3)))) == 2 * 2 * 27
    assert not tf.config.functions_run_eagerly()


def test_a_product_that_nothing_reads_is_free():
    assert _Total(lambda: [_Ones(2, 3) @ _Ones(3, 5), _Ones(2, 2) @ _Ones(2, 2)][1]) == 2 * 8
