"""One scan for every recurrent layer, and the LSTM's cell."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxonnx._core import (
    Activation,
    Array,
    OutOfRangeError,
    Tensor,
    flag,
    is_symbolic,
    named_activation,
    one_of,
    require,
    require_integers,
    require_rank,
    varying_like,
    with_others_fixed,
    working_type,
)

State = tuple[Array, ...]

# With a batch and projections at least this large, a CPU projects each step's inputs inside the loop.
_FEWEST_ROWS, _FEWEST_PROJECTED = 16, 2**20


class Direction(NamedTuple):
    """What a cell needs for one direction."""

    carried: Callable[..., Array]  # gives `h @ r.T` plus its bias, for all or a slice of the gates' rows
    peepholes: Array | None
    activations: Sequence[Activation]
    clip: float | None

    def gate(self, which: int, x: Array) -> Array:
        if self.clip is not None:
            x = jnp.where(x < -self.clip, -self.clip, jnp.where(x > self.clip, self.clip, x))
        return self.activations[which](x)


class _Weights(NamedTuple):
    """The weights of one direction."""

    w: Array
    w_bias: Array
    r: Array
    r_bias: Array
    peepholes: Array | None


@dataclass(frozen=True)
class RecurrenceOptions:
    """The attributes that all three operators have."""

    hidden_size: int | None = None
    direction: str = "forward"
    layout: int = 0
    clip: float | None = None
    activations: Sequence[str] | None = None
    activation_alpha: Sequence[float] | None = None
    activation_beta: Sequence[float] | None = None

    def functions(self, defaults: Sequence[str], directions: int) -> list[list[Activation]]:
        """The activations of each direction."""
        names, each = list(self.activations or list(defaults) * directions), len(defaults)
        # RNN's default lists two, whatever the direction.
        fits = len(names) == each * directions or (each, len(names)) == (1, 2)
        require(fits, f"activations={names}", f"{each * directions} names")
        alphas, betas = iter(self.activation_alpha or ()), iter(self.activation_beta or ())
        functions = [named_activation(name, alpha=alphas, beta=betas) for name in names]
        return [functions[i * each : (i + 1) * each] for i in range(directions)]


def check_sequence_lengths(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    *_: Tensor | None,
    **options: Any,
) -> None:
    if isinstance(sequence_lens, np.ndarray) and np.ndim(x) == 3:
        steps = np.shape(x)[bool(options.get("layout"))]
        if (wrong := sequence_lens[(sequence_lens < 0) | (sequence_lens > steps)]).size:
            raise OutOfRangeError(f"found the sequence length {wrong[0]}, expected 0 to {steps}")


def run_lstm(
    options: RecurrenceOptions,
    inputs: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    peepholes: Tensor | None,
    input_forget: int,
    fed_back: Callable[[Array], Array] = lambda h: h,
) -> tuple[Array, Array, Array]:
    """`lstm` on its first five `inputs`, with `fed_back(h)` as what the next step sees of `h`."""
    coupled = flag(input_forget, "input_forget")

    def cell(d: Direction, x: Array, h: Array, c: Array) -> State:
        *gates, candidate = jnp.split(x + d.carried(fed_back(h)), 4, 1)

        def gate(i: int, c: Array) -> Array:
            return d.gate(
                0, gates[i] if d.peepholes is None else gates[i] + jnp.split(d.peepholes, 3, 1)[i] * c
            )

        admit = gate(0, c)
        c = (1 - admit if coupled else gate(2, c)) * c + admit * d.gate(1, candidate)
        return gate(1, c) * d.activations[2](c), c

    initial = {"initial_h": initial_h, "initial_c": initial_c}
    return run_recurrence(cell, 4, ["Sigmoid", "Tanh", "Tanh"], options, *inputs, initial, peepholes)


def run_recurrence(
    cell: Callable[..., State],
    gates: int,
    default_activations: Sequence[str],
    options: RecurrenceOptions,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    lengths: Tensor | None,
    initial: Mapping[str, Tensor | None],
    p: Tensor | None = None,
) -> Any:
    """Check the shapes, and scan `cell` in each direction."""
    reversals = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    one_of(options.direction, "direction", reversals)
    require(options.clip is None or options.clip > 0, f"clip={options.clip}", "a positive number")
    require_rank(x, "x", 3)
    require_rank(r, "r", 3)
    batch_first, dtype = flag(options.layout, "layout"), working_type(x.dtype)
    count, hidden = len(reversals[options.direction]), options.hidden_size or r.shape[2]

    def given(value: Tensor | None, name: str, *shape: int) -> Array:
        if value is None:
            return jnp.zeros(shape, dtype)
        require(value.shape == shape, f"{name} of shape {value.shape}", f"{shape}")
        return jnp.astype(value, dtype)

    def swapped(value: Array) -> Array:
        return value.swapaxes(0, 1) if batch_first else value

    inputs = swapped(jnp.asarray(x)).astype(dtype)
    steps, batch, width = inputs.shape
    w, r = given(w, "w", count, gates * hidden, width), given(r, "r", count, gates * hidden, hidden)
    w_bias, r_bias = jnp.split(given(b, "b", count, 2 * gates * hidden)[:, None], 2, 2)
    peepholes = None if p is None else given(p, "p", count, 3 * hidden)[:, None]
    leading = (batch, count) if batch_first else (count, batch)
    states = [swapped(given(value, name, *leading, hidden)) for name, value in initial.items()]
    active = None
    if lengths is not None:
        require(lengths.shape == (batch,), f"sequence_lens of shape {lengths.shape}", f"({batch},)")
        require_integers(lengths, "sequence_lens")
        active = jnp.arange(steps, dtype=np.int32)[:, None, None] < lengths.astype(np.int32)[None, :, None]
        inputs = jnp.where(active, inputs, 0)  # padding may hold NaN, which must not reach a gradient
        states = [jnp.where(lengths[None, :, None] > 0, state, 0) for state in states]

    states, results = varying_like(states, inputs, w, r, b, peepholes), []
    for i, functions in enumerate(options.functions(default_activations, count)):
        weights = _Weights(w[i], w_bias[i], r[i], r_bias[i], None if peepholes is None else peepholes[i])
        scan = functools.partial(_scan, cell, functions, options.clip, reversals[options.direction][i])
        results.append(_scan_as_suits(scan, weights, inputs, tuple(s[i] for s in states), active))
    last, y = jax.tree.map(lambda *sides: jnp.stack(sides, -3).astype(x.dtype), *results)
    return jnp.moveaxis(y, 2, 0) if batch_first else y, *map(swapped, last)


def _scan(
    cell: Callable[..., State],
    activations: Sequence[Activation],
    clip: float | None,
    reverse: bool,
    weights: _Weights,
    inputs: Array,
    state: State,
    active: Array | None,
    projects_first: bool = True,
) -> tuple[State, Array]:
    """The last state and every `h`, in one direction."""
    steps, batch, _ = inputs.shape
    carried = _affine(weights.r, weights.r_bias, batch)
    project = _affine(weights.w, weights.w_bias, steps * batch if projects_first else batch)
    side = Direction(carried, weights.peepholes, activations, clip)

    def step(state: State, item: tuple[Array, Array | None]) -> tuple[State, Array]:
        x, active = item
        new = cell(side, x if projects_first else project(x), *state)
        if active is None:
            return new, new[0]
        return tuple(jnp.where(active, *pair) for pair in zip(new, state)), jnp.where(active, new[0], 0)

    return lax.scan(step, state, (project(inputs) if projects_first else inputs, active), reverse=reverse)


def _affine(matrix: Array, bias: Array, vectors: int) -> Callable[..., Array]:
    """`x @ matrix.T + bias`, for some or all rows of `matrix`, where `x` holds so many `vectors`."""
    # For one vector XLA would really transpose the matrix, which takes longer than the product.
    transposed = None if vectors == 1 else matrix.T

    def affine(x: Array, rows: slice = slice(None)) -> Array:
        y = jnp.inner(x, matrix[rows]) if transposed is None else x @ transposed[:, rows]
        return y + lax.broadcast_to_rank(bias[:, rows], y.ndim)

    return affine


def _scan_as_suits(scan: Callable[..., Any], weights: _Weights, inputs: Array, *rest: Any) -> Any:
    """Tuned: the projections of all steps of a large batch leave a CPU's cache, and cost page faults.

    Derivatives take them all at once anyway, or the weights' gradient would be added up step by step.
    """
    steps, batch, _ = inputs.shape
    if (
        is_symbolic(inputs.shape)
        or batch < _FEWEST_ROWS
        or steps * batch * len(weights.w) < _FEWEST_PROJECTED
    ):
        return scan(weights, inputs, *rest)

    leaves, structure = jax.tree.flatten((weights, inputs, *rest))

    def run(*leaves: Array, projects_first: bool = True) -> Any:
        return scan(*jax.tree.unflatten(structure, leaves), projects_first)

    @jax.custom_jvp
    def tuned(*leaves: Array) -> Any:
        return lax.platform_dependent(*leaves, cpu=functools.partial(run, projects_first=False), default=run)

    def jvp(leaves: Sequence[Array], tangents: Sequence[Any]) -> Any:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        function = with_others_fixed(run, leaves, moving)
        return jax.jvp(function, [leaves[i] for i in moving], [tangents[i] for i in moving])

    tuned.defjvp(jvp, symbolic_zeros=True)
    return tuned(*leaves)
