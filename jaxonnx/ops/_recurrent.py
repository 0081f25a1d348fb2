"""RNN, GRU and LSTM: one scan, with a cell for each."""

import functools
from collections.abc import Sequence
from typing import Literal

import jax.numpy as jnp

from jaxonnx._core import Array, Tensor, operator
from jaxonnx._kernels import Direction, RecurrenceOptions, check_sequence_lengths, run_lstm, run_recurrence

TimeDirection = Literal["forward", "reverse", "bidirectional"]
_recurrent = functools.partial(operator, since=7, check=check_sequence_lengths)


@_recurrent("RNN", outputs=2, fixed=("initial_h",), learned=("w", "r", "b"))
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    hidden_size: int | None = None,
    direction: TimeDirection = "forward",
    layout: int = 0,
    clip: float | None = None,
    activations: Sequence[str] | None = None,
    activation_alpha: Sequence[float] | None = None,
    activation_beta: Sequence[float] | None = None,
) -> tuple[Array, Array]:
    """The recurrence `h = f(x @ w.T + h @ r.T + biases)`. Returns every `h`, and the last.

    Args:
        x: (steps, batch, inputs).
        w, r: (directions, hidden, inputs) and (directions, hidden, hidden).
        b: (directions, 2 * hidden): the bias of `w`, then that of `r`.
        sequence_lens: (batch,). Later steps give zeros and leave the state alone. A length of 0 gives
            a last state of zeros.
        initial_h: (directions, batch, hidden), like the last state; by default zeros.
        direction: "forward", "reverse" or "bidirectional".
        layout: 1 puts the batch first, in `x`, the states and the result.
        clip: A bound on what enters each gate's activation.
        activations: `f` for each direction, by default "Tanh". Those with parameters take the next of
            `activation_alpha` and `activation_beta`.

    Returns:
        (steps, directions, batch, hidden) and (directions, batch, hidden).

    >>> x, one = np.array([[[1.0]], [[2.0]], [[3.0]]]), np.ones((1, 1, 1))
    >>> rnn(x, one, one, activations=["Relu"])[0].ravel().tolist()
    [1.0, 3.0, 6.0]
    """

    def cell(d: Direction, x: Array, h: Array) -> tuple[Array]:
        return (d.gate(0, x + d.carried(h)),)

    options = RecurrenceOptions(
        hidden_size, direction, layout, clip, activations, activation_alpha, activation_beta
    )
    return run_recurrence(cell, 1, ["Tanh"], options, x, w, r, b, sequence_lens, {"initial_h": initial_h})


@_recurrent("GRU", outputs=2, fixed=("initial_h",), learned=("w", "r", "b"))
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    hidden_size: int | None = None,
    direction: TimeDirection = "forward",
    layout: int = 0,
    clip: float | None = None,
    activations: Sequence[str] | None = None,
    activation_alpha: Sequence[float] | None = None,
    activation_beta: Sequence[float] | None = None,
    linear_before_reset: int = 0,
) -> tuple[Array, Array]:
    """A gated recurrent unit. As `rnn`, with the update, reset and hidden gates stacked in the weights.

    With each gate's own rows of `w` and `r`, and their biases left out:

        update, reset = f(x @ w.T + h @ r.T)
        h = (1 - update) * g(x @ w.T + (reset * h) @ r.T) + update * h

    `w`, `r` and `b` have `3 * hidden` where `rnn`'s have `hidden` rows. The `activations` f and g are by
    default "Sigmoid" and "Tanh". `linear_before_reset` resets `h @ r.T + bias`, as PyTorch does, instead of
    `h`.

    >>> x, w = np.zeros((2, 1, 1)), np.zeros((1, 3, 1))  # update = 0.5, so each step halves h
    >>> gru(x, w, w, initial_h=np.array([[[8.0]]]))[0].ravel().tolist()
    [4.0, 2.0]
    """

    def cell(d: Direction, x: Array, h: Array) -> tuple[Array]:
        split = 2 * h.shape[1]
        carried = d.carried(h) if linear_before_reset else d.carried(h, slice(split))
        update, reset = jnp.split(d.gate(0, x[:, :split] + carried[:, :split]), 2, 1)
        kept = reset * carried[:, split:] if linear_before_reset else d.carried(reset * h, slice(split, None))
        return ((1 - update) * d.gate(1, x[:, split:] + kept) + update * h,)

    options = RecurrenceOptions(
        hidden_size, direction, layout, clip, activations, activation_alpha, activation_beta
    )
    defaults = ["Sigmoid", "Tanh"]
    return run_recurrence(cell, 3, defaults, options, x, w, r, b, sequence_lens, {"initial_h": initial_h})


@_recurrent("LSTM", outputs=3, fixed=("initial_h", "initial_c"), learned=("w", "r", "b", "p"))
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    p: Tensor | None = None,
    *,
    hidden_size: int | None = None,
    direction: TimeDirection = "forward",
    layout: int = 0,
    clip: float | None = None,
    activations: Sequence[str] | None = None,
    activation_alpha: Sequence[float] | None = None,
    activation_beta: Sequence[float] | None = None,
    input_forget: int = 0,
) -> tuple[Array, Array, Array]:
    """A long short-term memory. As `rnn`, with the input, output, forget and cell gates in the weights.

    With each gate's own rows of `w` and `r`, and their biases left out:

        input, output, forget = f(x @ w.T + h @ r.T)
        c = forget * c + input * g(x @ w.T + h @ r.T)
        h = output * k(c)

    Returns every `h`, the last `h` and the last cell `c`. `w`, `r` and `b` have `4 * hidden` where `rnn`'s
    have `hidden` rows, and `initial_c` is shaped like `initial_h`. The peepholes `p`,
    (directions, 3 * hidden), show `c` to the first three gates. The `activations` f, g and k are by default
    "Sigmoid", "Tanh" and "Tanh". `input_forget` makes the forget gate 1 minus the input gate.

    >>> x, w = np.zeros((2, 1, 1)), np.zeros((1, 4, 1))  # forget = 0.5, so each step halves c
    >>> lstm(x, w, w, initial_c=np.array([[[8.0]]]))[2].tolist()
    [[[2.0]]]
    """
    options = RecurrenceOptions(
        hidden_size, direction, layout, clip, activations, activation_alpha, activation_beta
    )
    return run_lstm(options, (x, w, r, b, sequence_lens), initial_h, initial_c, p, input_forget)
