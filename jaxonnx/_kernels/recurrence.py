"""One scan for every recurrent layer, and the LSTM's cell."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import (
    Activation,
    Array,
    OutOfRangeError,
    Tensor,
    flag,
    named_activation,
    one_of,
    require,
    require_integers,
    require_rank,
    varying_like,
    working_type,
)

State = tuple[Array, ...]


class Direction(NamedTuple):
    """What a cell needs for one direction."""

    r: Array  # (hidden, gates * hidden)
    r_bias: Array
    peepholes: Array | None
    activations: Sequence[Activation]
    clip: float | None

    def gate(self, which: int, x: Array) -> Array:
        if self.clip is not None:
            x = jnp.where(x < -self.clip, -self.clip, jnp.where(x > self.clip, self.clip, x))
        return self.activations[which](x)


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
        *gates, candidate = jnp.split(x + fed_back(h) @ d.r + d.r_bias, 4, 1)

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
        side = Direction(
            r[i].T, r_bias[i], None if peepholes is None else peepholes[i], functions, options.clip
        )
        projected = inputs @ w[i].T + w_bias[i, None]
        step, state = functools.partial(_step, functools.partial(cell, side)), tuple(s[i] for s in states)
        results.append(lax.scan(step, state, (projected, active), reverse=reversals[options.direction][i]))
    last, y = jax.tree.map(lambda *sides: jnp.stack(sides, -3).astype(x.dtype), *results)
    return jnp.moveaxis(y, 2, 0) if batch_first else y, *map(swapped, last)


def _step(cell: Callable[..., State], state: State, item: tuple[Array, Array | None]) -> tuple[State, Array]:
    projected, active = item
    new = cell(projected, *state)
    if active is None:
        return new, new[0]
    return tuple(jnp.where(active, *pair) for pair in zip(new, state)), jnp.where(active, new[0], 0)
