"""What a written file may need besides `ops`. It gets a copy of each definition that it uses.

This is read as text, and may use only public names.
"""
# mypy: ignore-errors

import functools
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax import lax

import jaxonnx
from jaxonnx import ops


def read(name):
    """The arrays in a file beside this one. A type that .npy lacks is stored as a field of its name."""
    with np.load(Path(__file__).with_name(name)) as file:
        return {key: x.view(x.dtype.names[0]) if x.dtype.names else x for key, x in file.items()}


def load_weights():
    return jax.device_put(read("weights.npz"))


@functools.cache
def constant(name):
    return read("constants.npz")[name]


def under(weights, module):
    """The weights of one module, by their names inside it."""
    return {name[len(module) + 1 :]: x for name, x in weights.items() if name.startswith(module + ".")}


def require_x64():
    if not jax.config.jax_enable_x64:
        raise RuntimeError("this model computes in float64: run it under `with jax.enable_x64():`")


def on_host(op, *inputs, **attributes):
    """`op` on values that follow from shapes alone, as NumPy arrays even under `jit`."""
    with jax.ensure_compile_time_eval(), jax.enable_x64(True):
        return jax.tree.map(np.asarray, op(*inputs, **attributes))


def eagerly(op, *inputs, **attributes):
    """`op`, whose result stays concrete under `jit` if its inputs are."""
    with jax.ensure_compile_time_eval():
        return op(*inputs, **attributes)


def in_64_bits(op, *inputs, **attributes):
    """`op` with 64-bit types on, which JAX's default mode would wrap at 32 bits."""
    with jax.enable_x64(True):
        return op(*inputs, **attributes)


def wide(x, dtype=np.int64):
    with jax.enable_x64(True):
        return jnp.asarray(x).astype(dtype)


def narrow(x):
    """A 64-bit integer in the width of JAX's mode. One that does not fit saturates."""
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(x.dtype))
    with jax.enable_x64(True):
        return jnp.clip(x, limits.min, limits.max).astype(limits.dtype)


def at_least_float32(x):
    return x.astype(np.float32) if x.dtype in (jnp.float16, jnp.bfloat16) else x


def over_last_axes(op, x, axis=1):
    """`op` over all the axes from `axis` on, as before opset 13."""
    return op(ops.flatten(x, axis=axis)).reshape(x.shape)


def onnx_node(op_type, opset, /, *inputs, outputs=1, **attributes):
    """An operator that has no function in `ops`, as a model of one node."""
    domain, _, name = op_type.rpartition("::")
    feeds = {f"x{i}": x for i, x in enumerate(inputs) if x is not None}
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    results = [f"y{i}" for i in range(outputs)]
    node = onnx.helper.make_node(name, names, results, domain=domain, **attributes)
    ends = ([*map(onnx.helper.make_empty_tensor_value_info, side)] for side in (feeds, results))
    graph = onnx.helper.make_graph([node], name, *ends)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid(domain, opset)])
    return loaded(model.SerializeToString())(*feeds.values())


@functools.cache
def loaded(model):
    return jaxonnx.load(model)


def stream(key, *numbers, seeded=False):
    """The random key of one node, at one iteration of any loops around it."""
    key = jax.random.key(0) if key is None and seeded else key
    return None if key is None else functools.reduce(jax.random.fold_in, numbers, key)


def branch(condition, if_true, if_false):
    """`lax.cond`, but a concrete condition traces only the branch that it takes."""
    if isinstance(condition, jax.core.Tracer):
        return lax.cond(condition.reshape(()), if_true, if_false)
    return if_true() if np.asarray(condition).item() else if_false()


def unrolled(step, state, indices):
    """`lax.scan` in Python, for a step whose shapes follow from its index."""
    rows = []
    for index in indices:
        state, row = step(state, index)
        rows.append(row)
    return state, [jnp.stack(column) for column in zip(*rows, strict=True)]


def while_loop(step, state, going, count=None, limit=None):
    """Up to `count` steps, while they say so. Reverse mode needs a concrete `count`, or a `limit`."""
    if count is not None and not isinstance(count, jax.core.Tracer):
        count = max(np.asarray(count).item(), 0)
        count, limit = (count, count) if count < 2**31 - 1 else (None, limit)

    def running(carry):
        return carry[1] if count is None else carry[1] & (carry[0] < jnp.reshape(count, ()))

    def advance(carry):
        state, going = step(carry[2], carry[0])
        return carry[0] + 1, jnp.reshape(going, ()), state

    def spoiled(x):  # a loop that `limit` cut short gives NaN, or the lowest integer
        if jnp.issubdtype(x.dtype, jnp.floating):
            return x * jnp.where(running(last), jnp.nan, 1).astype(x.dtype)
        with jax.enable_x64(True):
            return x if x.dtype == bool else jnp.where(running(last), jnp.iinfo(x.dtype).min, x)

    first = (jnp.asarray(0, int), jnp.reshape(going, ()), state)
    if limit is None:
        return lax.while_loop(running, advance, first)[2]
    last, _ = lax.scan(
        lambda c, _: (lax.cond(running(c), advance, lambda c: c, c), None), first, length=limit
    )
    return jax.tree.map(spoiled, last[2])


@jax.custom_jvp
def with_gradient_of(y, other):
    """The value of `y`, with the derivatives of `other`."""
    return y


with_gradient_of.defjvp(lambda xs, tangents: (with_gradient_of(*xs), tangents[1].astype(xs[0].dtype)))


def embedding_gradient(y, table, indices, padding_idx, scale_grad_by_freq):
    """`y`, with the gradient of PyTorch's `embedding`."""
    counts = jnp.zeros(len(table)).at[indices].add(1)[indices] if scale_grad_by_freq else 1
    return with_gradient_of(
        y, y * (jnp.where(indices == padding_idx, 0, 1.0) / counts)[..., None].astype(y.dtype)
    )


def clamp_gradient(y, x, low=None, high=None, *, inclusive):
    """`y`, with the gradient of PyTorch's `clamp`, or that of `hardtanh` if the bounds are not inclusive."""
    for bound, beyond in ((low, jnp.less), (high, jnp.greater)):
        if bound is not None:
            bound = jnp.asarray(bound, x.dtype)
            x = jnp.where(beyond(x, bound) | ((x == bound) & (not inclusive)), bound, x)
    return with_gradient_of(y, x)


def first_extreme_gradient(y, x, axis, kind):
    """`y`, whose gradient goes to the first of equal elements, as in PyTorch's `max(dim)`."""
    first = {"max": jnp.argmax, "min": jnp.argmin}[kind](x, axis, keepdims=True)
    return with_gradient_of(y, jnp.take_along_axis(x, first, axis).reshape(y.shape))


def log_one_minus_sigmoid(one, x):
    return one * jax.nn.log_sigmoid(-x)


def log_add_pow(base, a, other_base, b):
    return jnp.logaddexp(jnp.log(base) * a.astype(base.dtype), jnp.log(other_base) * b.astype(base.dtype))


def atan_of_quotient(y, x):
    """`atan(y / x)`, which is 0 at the origin, and has a finite gradient everywhere."""
    size = lax.stop_gradient(jnp.maximum(abs(x), abs(y)))
    unit = jnp.where(size == 0, 1, size) * jnp.where(jnp.signbit(x), -1, 1).astype(size.dtype)
    y, x = (jnp.where(jnp.isinf(c), jnp.sign(c) * jnp.sign(unit), ops.div(c, unit)) for c in (y, x))
    return jnp.where(size == 0, 0, jnp.atan2(y, jnp.where(size == 0, 1, x)))


def sinc(x):
    return jnp.sinc(x / math.pi)


def xlog_y(x, logarithm):
    """`x * logarithm`, with a finite gradient where `x` is 0."""
    return x * jnp.where(jnp.isfinite(logarithm) | (x != 0), logarithm, 0)


def straight_through(quantised, estimate, saturates):
    """Quantised values as floats, with the gradient of their unrounded estimate where that is in range."""
    if saturates:
        is_whole = jnp.issubdtype(quantised.dtype, jnp.integer)
        limits = (jnp.iinfo if is_whole else jnp.finfo)(quantised.dtype)
        level = jnp.round(estimate) if is_whole else estimate
        estimate = jnp.where(jnp.clip(level, float(limits.min), float(limits.max)) == level, estimate, 0)
    return with_gradient_of(quantised.astype(np.float32), estimate)


def along(values, x, axis, block_size=0):
    """Scales or zero points as floats that broadcast against `x`."""
    values = jnp.asarray(values).astype(np.float32)
    if block_size:
        return jnp.take(values, np.arange(x.shape[axis]) // block_size, axis)
    if values.size == 1:
        return values.reshape(())
    return (
        values.reshape([-1 if i == axis % x.ndim else 1 for i in range(x.ndim)])
        if values.ndim == 1
        else values
    )


def quantize_linear_on_floats(x, scale, zero_point=0, axis=1, block_size=0, **_):
    """The quantised values before they are rounded."""
    step = lax.stop_gradient(along(scale, x, axis, block_size))
    return x.astype(np.float32) / step + along(zero_point, x, axis, block_size * (np.ndim(zero_point) > 0))


def dynamic_quantize_linear_on_floats(x):
    return quantize_linear_on_floats(x, *ops.dynamic_quantize_linear(x)[1:])


def mat_mul_integer_on_floats(a, b, a_zero=None, b_zero=None):
    a = a if a_zero is None else ops.sub(a, along(a_zero, a, -2))
    return ops.matmul(a, b if b_zero is None else ops.sub(b, along(b_zero, b, -1)))


def conv_integer_on_floats(x, w, x_zero=None, w_zero=None, **window):
    x = x if x_zero is None else x - along(x_zero, x, 1)
    return ops.conv(x, w if w_zero is None else w - along(w_zero, w, 0), **window)


def qlinear_conv_on_floats(x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias=None, **window):
    y = conv_integer_on_floats(x, w, x_zero, w_zero, **window)
    y = y if bias is None else y + along(bias, y, 1)
    return quantize_linear_on_floats(y * along(x_scale, y, 1) * along(w_scale, y, 1), y_scale, y_zero)


def qlinear_mat_mul_on_floats(a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero):
    a, b = ops.mul(ops.sub(a, along(a_zero, a, -2)), along(a_scale, a, -2)), ops.sub(b, along(b_zero, b, -1))
    return quantize_linear_on_floats(ops.matmul(a, ops.mul(b, along(b_scale, b, -1))), y_scale, y_zero)
