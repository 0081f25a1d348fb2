"""Each family of `lax` primitives, with the cases where JAX's rules are not ONNX's."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxonnx
from tests.export.checking import assert_exports, in_onnxruntime, integers, op_types
from tests.support import normal

AWKWARD = np.float32(
    [0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 0.49999997, 1, -1, 7, 3e9, -3e9, np.inf, -np.inf, np.nan]
)
WHOLE = np.int32([0, 1, -1, 2, -2, 7, -7, 31, 32, 40, 2**31 - 1, -(2**31)])


def test_functions_of_one_float():
    names = "abs sign floor ceil sqrt exp exp2 log tanh arctan arcsinh square negative cbrt log1p expm1 round"
    names += " signbit isnan isinf isfinite trunc reciprocal"
    activations = (
        "relu relu6 elu selu celu leaky_relu softplus sigmoid silu hard_tanh hard_swish log_sigmoid mish"
    )

    def function(x):
        casts = [x.astype(dtype) for dtype in (np.int32, np.uint8, np.int16, np.uint32, bool)]
        powers = [
            x**0,
            x**3,
            x**-2,
            lax.rsqrt(x),
            lax.round(x),
            lax.erf(x),
            lax.erfc(x),
            lax.clamp(-1.0, x, 2.0),
        ]
        found = [getattr(jnp, n)(x) for n in names.split()] + [
            getattr(jax.nn, n)(x) for n in activations.split()
        ]
        return casts, powers, found

    assert_exports(function, AWKWARD)


def test_small_results_keep_their_digits():
    x = np.float32([1e-20, -1e-12, 1e-7, -3e-5, 1e-3, 0.3, 0.99, 1.01, 1.5, 3, 5, 9])

    def function(x):
        return jnp.log1p(x), jnp.expm1(x), lax.erfc(x), jax.nn.softplus(-8 * x)

    for actual, expected in zip(in_onnxruntime(jaxonnx.export(function, x), x), function(x)):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_functions_of_two_floats():
    def function(x):
        a, b = x[:, None], x[None]
        names = "add subtract multiply divide maximum minimum arctan2 fmod mod power"
        names += " equal not_equal less greater_equal"
        return (
            [getattr(jnp, name)(a, b) for name in names.split()],
            jnp.logaddexp(a, b),
            jnp.where(a < b, a, b),
        )

    assert_exports(function, AWKWARD)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int8, np.uint16])
def test_integer_arithmetic_wraps_and_divides_as_in_jax(dtype):
    def function(x):
        a, b = jnp.broadcast_arrays(x[:, None], x[None])
        binary = (
            lax.div,
            lax.rem,
            jnp.floor_divide,
            jnp.mod,
            lax.add,
            lax.mul,
            lax.max,
            lax.lt,
            lax.shift_left,
        )
        binary += (lax.shift_right_logical, lax.shift_right_arithmetic)
        unary = (jnp.negative, jnp.abs, jnp.sign, jnp.cumsum, jnp.sort, jnp.argmax, jnp.max, jnp.sum)
        return [f(a, b) for f in binary], [f(x) for f in unary], a @ b, x // 3, x % 3, x**3, x.astype(np.int8)

    assert_exports(function, WHOLE.astype(dtype))


def test_logic():
    def function(x, n):
        a, b = x > 0, x < 1
        chosen = lax.select_n(jnp.abs(n) % 3, x, 2 * x, 3 * x)
        return a & b, a | b, a ^ b, ~a, a == b, a < b, jnp.where(a, b, ~b), a.any(0), a.all(), a.sum(), chosen

    assert_exports(function, ("n", 3), integers("n", 3))
    assert_exports(lambda n: (n & 5, n | n[::-1], n ^ 3, ~n), integers("n"), opsets=[18])


def test_moving_elements():
    def function(x):
        n, y = x.shape[0], x.transpose(2, 0, 1)
        return (
            (y, y.reshape(4, -1), x.reshape(3 * n, 2, 2), x.ravel(), x[:, None, :, :1].squeeze(3), x, x),
            (x[1:], x[:-1, ::2], x[::-1], y[:, -1], y[::-2, :, 1:], x[:, :0], x[n // 2 :], x[..., ::-1]),
            (jnp.concatenate([y, y + 1], 1), jnp.stack([x, jnp.ones_like(x)], 2), jnp.split(y, [1, 3])),
            (jnp.unstack(x, axis=1), jnp.tile(y, (2, 1, 3)), jnp.repeat(x, 2, 1), jnp.roll(x, 1, (0, 2))),
            (jnp.broadcast_to(x[:, :1], (2, n, 5, 4)), jnp.broadcast_to(x[:, :1], (n, 5, 4)).reshape(n, 20)),
            (jnp.arange(n), jnp.eye(n), jnp.tril(x), jnp.full(n * n + 1, n // 2 + n % 2), jnp.zeros((2, 3))),
            (lax.reshape(x, (4, n * 3), (2, 0, 1)), lax.stop_gradient(x), jnp.arange(5000.0) + x[0, 0, 0]),
        )

    (n,) = jax.export.symbolic_shape("n", constraints=["n >= 2"])
    for opset, size in itertools.product((17, 22), (2, 5)):
        model, x = jaxonnx.export(function, (n, 3, 4), opset=opset), normal(size, 3, 4)
        for actual, expected in zip(
            in_onnxruntime(model, x), jax.tree.leaves(jax.jit(function)(x)), strict=True
        ):
            np.testing.assert_array_equal(actual, expected, strict=True)


def test_padding():
    def function(x):
        modes = [
            jnp.pad(x, [(0, 0), (2, 1), (1, 3)], mode) for mode in ("constant", "edge", "reflect", "wrap")
        ]
        gaps = lax.pad(x.mT, x.sum(), [(1, 0, 1), (-1, 2, 2), (1, -2, 0)])
        return (
            modes,
            gaps,
            jnp.pad(x > 0, 1),
            jnp.pad(x, [(0, x.shape[0]), (0, 0), (0, 0)], constant_values=2),
        )

    assert_exports(function, ("n", 3, 4))


def test_reductions_and_order():
    def function(x):
        y = x.transpose(1, 2, 0)
        names = ("sum", "prod", "max", "min", "mean", "var")
        return (
            [getattr(y, name)(axis) for name in names for axis in (0, (1, 2), None)],
            (y.argmax(0), y.argmin(2), jnp.broadcast_to(x[:, :1], x.shape).sum(1), jax.nn.logsumexp(y, 1)),
            [f(y, 2, reverse=back) for f in (lax.cumsum, lax.cumprod, lax.cummax) for back in (False, True)],
            (lax.cumlogsumexp(x, 1), jax.nn.softmax(y, 0), jax.nn.log_softmax(y), jax.nn.softmax(x, (1, 2))),
            (jnp.sort(y, 0), jnp.argsort(y), lax.top_k(x, 2), jnp.linalg.norm(x, axis=1), jnp.median(x, 2)),
        )

    assert_exports(function, ("n", 3, 4))


def test_ties_and_nan_in_an_order():
    def function(x):
        return (
            (x.max(1), x.min(1), x.argmax(1), x.argmin(1), jnp.sort(x), jnp.argsort(x), lax.top_k(x[:2], 3)),
            (jnp.argsort(x, descending=True), jnp.lexsort(x[:2]), jnp.searchsorted(jnp.sort(x[2]), x[1])),
        )

    nan, inf = np.nan, np.inf
    assert_exports(function, np.float32([[1, 3, 3, 1, 2], [2, nan, 2, 5, nan], [nan, inf, 0, -inf, inf]]))


def test_products():
    equations = [
        "nab,bc->nac",
        "nab,ab->n",
        "nab,ca->cbn",
        "nab,nac->nbc",
        "nab,nab->an",
        "nab,c->cnab",
        "nab,nb->an",
    ]

    def function(x):
        sizes = dict(zip("nabc", (*x.shape, 5)))
        results = []
        for equation in equations:
            shape = [sizes[letter] for letter in equation.split("->")[0].split(",")[1]]
            other = jnp.sin(jnp.arange(np.prod(shape), dtype=np.float32)).reshape(shape)
            results.append(jnp.einsum(equation, x, other))
        small = (x * 9).astype(np.int8)
        return results, x[0, 0] @ x[0, 1], jnp.matmul(small, small.mT, preferred_element_type=np.int32)

    assert_exports(function, ("n", 3, 4))


def test_convolutions():
    w, layout = normal(3, 2, 2, 4), ("NHWC", "HWIO", "NHWC")

    def function(x):
        def convolve(strides, padding, **options):
            return lax.conv_general_dilated(
                x, w, strides, padding, dimension_numbers=layout, feature_group_count=2, **options
            )

        square, line = normal(3, 2, 4, 3), normal(2, x.shape[2], 3)
        return (
            (convolve((2, 1), "SAME"), convolve((1, 2), [(3, 1), (-1, 2)], rhs_dilation=(1, 2))),
            convolve((1, 2), [(4, 5), (-1, 0)], lhs_dilation=(2, 3), rhs_dilation=(1, 2)),
            [lax.conv_transpose(x, square, (2, 3), padding) for padding in ("SAME", "VALID")],
            lax.conv(x[:, 0], line, (1,), "VALID"),
            jax.vmap(lambda image, scale: lax.conv(image[None, 0], line * scale, (1,), "SAME"))(
                x[:1].repeat(2, 0), w[0, 0, :, 0]
            ),
        )

    assert_exports(function, ("n", "height", 5, 4))


def test_windows():
    def function(x):
        def pool(x, start, combine, window, strides, padding, **options):
            return lax.reduce_window(x, start, combine, window, strides, padding, **options)

        whole, ones = (x * 9).astype(np.int32), (1, 1, 1, 1)
        return (
            pool(x, -np.inf, lax.max, (1, 3, 2, 1), (1, 2, 2, 1), "SAME"),
            pool(
                x,
                np.inf,
                lax.min,
                (1, 1, 2, 2),
                ones,
                [(0, 0), (0, 0), (1, 0), (0, 1)],
                window_dilation=(1, 1, 2, 1),
            ),
            pool(x, 0.0, lax.add, (1, 2, 3, 1), (1, 1, 2, 1), [(0, 0), (3, 0), (1, 1), (0, 0)]),
            pool(x, 0.0, lax.add, (2, 2, 2, 2), ones, "SAME", window_dilation=(1, 1, 2, 1)),
            pool(x, 0.0, lax.add, (1, 1, 2, 1), ones, "VALID", base_dilation=(1, 1, 2, 1)),
            pool(x, 0.0, lax.add, (1, *x.shape[1:3], 1), ones, "VALID"),
            pool(whole, np.iinfo(np.int32).min, lax.max, (1, 1, 3, 1), ones, "SAME"),
            pool(x, jnp.array(-np.inf, x.dtype), lambda a, b: lax.max(b, a), (1, 1, 2, 2), ones, "SAME"),
            lax.reduce(x, 0.0, lambda a, b: a + b, [0, 2]),
            pool(x[0, 0, :, 0], -np.inf, lax.max, (2,), (2,), "VALID"),
        )

    assert_exports(function, ("n", "height", 5, 4))


def test_reading_out_of_range():
    def function(x, i):
        return (
            (x[i], x[:, i], x[i, :, i[::-1]], x[:, i[:, :1], i], x[i[0, 0]], x[0, :, i[0, 1]], x[:, [2, 0]]),
            (jnp.take(x, i, 1), jnp.take(x, i, 2, mode="wrap"), x.at[i, i].get(mode="fill", fill_value=7)),
            (jnp.take(i, i, 1), jnp.take(x, i.astype(np.uint8), 1, mode="clip"), jax.nn.one_hot(i, 4)),
            jnp.take_along_axis(x, i[:, :, None], 1),
            (lax.dynamic_slice(x, (i[0, 0], 1, i[0, 1]), (1, 2, 3)), lax.dynamic_slice_in_dim(x, 9, 2, 2)),
            jax.vmap(lambda item, at: lax.dynamic_slice(item, at, (2, 2)))(x, i),
            jnp.diagonal(x, axis1=1, axis2=2),
        )

    assert_exports(function, ("n", 3, 4), integers("n", 2))


def test_writing_out_of_range():
    def function(x, i):
        one = i[0, 0]
        return (
            (
                x.at[i].add(1.5),
                x.at[:, i].mul(2.0),
                x.at[i, :, i].add(x[0, :, 0]),
                x.at[:, i].add(2.0, mode="clip"),
            ),
            (
                x.at[0].set(1.0),
                x.at[:, 1:, ::2].set(x[:, :2, :2]),
                x.at[:, one].set(0.0),
                x.at[:, 7].set(0.0),
            ),
            (x.at[i].subtract(1.0), jax.ops.segment_sum(x, i[:, 0], 4), jnp.bincount(i.ravel(), length=5)),
            lax.dynamic_update_slice(x, x[:1, :2, :1] + 1, (one, i[0, 1], 2)),
            jax.vmap(lambda item, at: lax.dynamic_update_slice(item, jnp.ones((2, 2)), at))(x, i),
        )

    assert_exports(function, ("n", 3, 4), integers("n", 2))
    assert_exports(lambda x, i: (x.at[i].max(0.5), x.at[i].min(0.5)), ("n",), integers(4), opsets=[18])


def test_resizing_images():
    def function(x):
        n, height = x.shape[:2]
        methods = ("nearest", "linear", "cubic", "lanczos3")
        return [jax.image.resize(x, (n, 2 * height, 3, 2), method) for method in methods]

    assert_exports(function, ("n", 3, 7, 2))
    assert_exports(lambda x: function(x)[:2], ("n", "height", 7, 2), opsets=[22])


def test_branches_and_loops():
    w = jnp.asarray(normal(3, 3))

    def function(x, i):
        def step(state, row):
            state = lax.cond(row.sum() > 0, lambda: jnp.tanh(state @ w.T + row), lambda: state)
            return state, (state * x.mean(), row, 1.0)

        def grow(row):
            return lax.while_loop(
                lambda s: jnp.abs(s[0]).sum() < 20, lambda s: (s[0] * 2, s[1] + 1), (row, 0)
            )

        return (
            [lax.scan(step, jnp.zeros(3), x, reverse=back) for back in (False, True)],
            [
                lax.switch(k, [jnp.sin, jnp.cos, lambda x: x, jnp.zeros_like], x)
                for k in (i[0], i[1], 1, i[0] % 4)
            ],
            (grow(x), jax.vmap(grow)(x), lax.map(jnp.sum, x), lax.scan(step, x[0], x[:0])),
            (lax.fori_loop(0, 3, lambda k, x: x * 2, x), lax.fori_loop(0, i[1], lambda k, x: x + 1, x)),
            lax.scan(lambda total, _: (total + 1, total), 0, length=3),
            jax.vmap(lambda row: lax.cond(row[0] > 0, jnp.sin, jnp.cos, row))(x),
        )

    assert {"If", "Scan", "Loop"} <= set(op_types(assert_exports(function, ("n", 3), integers(2))))


def test_calls_and_custom_derivatives():
    @jax.custom_vjp
    def doubled(x):
        return 2 * x

    doubled.defvjp(lambda x: (2 * x, None), lambda _, dy: (3 * dy,))

    def function(x):
        jax.debug.print("", ordered=False)
        anywhere = lax.platform_dependent(x, tpu=jnp.cos, default=jnp.sin)
        return jax.checkpoint(doubled)(x), jax.grad(lambda x: jax.nn.relu(doubled(x)).sum())(x), anywhere

    assert_exports(function, ("n", 3))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 4e-3), (jnp.bfloat16, 3e-2)])
def test_half_precision(dtype, tolerance):
    w = jnp.asarray(normal(3, 4), dtype)

    def function(x):
        y = jnp.pad(jnp.tanh(x.astype(dtype) @ w), 1)
        return jax.nn.softmax(jnp.concatenate([y, y[::-1]]).T).astype(np.float32)

    assert assert_exports(function, ("n", 3), tolerance=tolerance).params["w"].dtype == dtype


def test_64_bit_types():
    with jax.enable_x64():
        x, i = normal(4, 3, dtype=np.float64), np.array([2**40 + 1, -5, 1])

        def function(x, i):
            return (
                x @ x.T / 3,
                x[i],
                i // 7,
                i.astype(np.int32).astype(np.int64),
                x.argmax(0),
                jax.nn.softmax(x),
            )

        assert_exports(function, x, i, tolerance=1e-13)
