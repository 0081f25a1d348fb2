"""Scan."""

from typing import Any

import jax.numpy as jnp

from jaxonnx._convert.control.tracing import known_state, scanned, stacked
from jaxonnx._convert.graph import GraphBreak, needing_value
from jaxonnx._convert.run import Body, Iterations
from jaxonnx._core import (
    Error,
    Ints,
    Tensor,
    axis_of,
    flag,
    ints,
    is_readable,
    is_symbolic,
    known,
    namespace,
    on_host,
    register,
    require,
)


@register("Scan", since=9, runs="graph", outputs=None)
def scan(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
) -> tuple[Any, ...] | GraphBreak:
    require(1 <= num_scan_inputs <= len(inputs), f"num_scan_inputs={num_scan_inputs}", f"1 to {len(inputs)}")
    state, sequences = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:]
    xs = [
        namespace(x).moveaxis(x, axis_of(axis, x.ndim), 0)[:: -1 if backwards else 1]
        for x, axis, backwards in _layouts(sequences, scan_input_axes, scan_input_directions)
    ]
    lengths = [x.shape[0] for x in xs]
    require(len(set(lengths)) == 1, f"scan inputs of lengths {lengths}", "one length")
    if isinstance(results := _iterate(body, state, xs), GraphBreak):
        return results
    state, ys = results
    ys = [
        namespace(y).moveaxis(y[:: -1 if backwards else 1], 0, axis_of(axis, y.ndim))
        for y, axis, backwards in _layouts(ys, scan_output_axes, scan_output_directions)
    ]
    return (*state, *ys)


def _layouts(tensors: Any, axes: Ints | None, directions: Ints | None) -> list[tuple[Any, int, bool]]:
    lists = [(0,) * len(tensors) if given is None else ints(given, "axes") for given in (axes, directions)]
    require(
        {len(x) for x in lists} == {len(tensors)}, f"axes and directions {lists}", f"{len(tensors)} of each"
    )
    return [(x, axis, flag(direction, "direction")) for x, axis, direction in zip(tensors, *lists)]


def _iterate(body: Body, state: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]] | GraphBreak:
    count, length, names = len(state), xs[0].shape[0], body.graph.inputs
    known_items = {name: x for name, x in zip(names[count:], xs) if on_host(x)}
    loop = Iterations(0, length, "", known_items, known_state(names, state, body.graph.outputs))

    def step(state: list[Any], item: tuple[Any, list[Any]]) -> Any:
        results = body(*state, *item[1], step=item[0], traced=True, loop=loop)
        return results if isinstance(results, GraphBreak) else (results[:count], results[count:])

    if body.outer.context.run_in_segments is None:
        try:
            compiled = scanned(step, state, (jnp.arange(length), xs), body)
        except Error:
            if length != 0:  # a body that never runs need not make sense
                raise
        else:
            if is_symbolic(length) or not isinstance(compiled, GraphBreak) or compiled.split:
                return compiled
    rows = []
    for index, items in enumerate(zip(*xs)):
        if isinstance(results := body(*state, *items, step=index), GraphBreak):
            return results
        state = results[:count]
        rows.append(results[count:])
    return state, [
        stacked([row[i] for row in rows], t) for i, t in enumerate(body.graph.output_types[count:])
    ]


@register("Scan", since=8, runs="graph", static=("sequence_lens",), outputs=None)
def batched_scan(
    sequence_lens: Tensor | None = None,
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    directions: Ints | None = None,
) -> tuple[Any, ...] | GraphBreak:
    """In opset 8 everything has a batch axis first, and each item may stop early."""
    if not is_readable(sequence_lens):
        return needing_value("sequence_lens")
    count, (batch, longest) = len(inputs) - num_scan_inputs, inputs[-1].shape[:2]
    lengths = (
        [longest] * batch if sequence_lens is None else ints(known(sequence_lens, "sequence_lens"), "lengths")
    )
    fits = len(lengths) == batch and all(0 <= n <= longest for n in lengths)
    require(fits, f"sequence_lens={list(lengths)}", f"{batch} lengths of at most {longest}")
    items = []
    for item, length in enumerate(lengths):
        sliced = [x[item] if i < count else x[item, :length] for i, x in enumerate(inputs)]
        results = scan(*sliced, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
        if isinstance(results, GraphBreak):
            return results
        padded = (
            namespace(y).pad(y, [(0, longest - length)] + [(0, 0)] * (y.ndim - 1)) for y in results[count:]
        )
        items.append([*results[:count], *padded])
    return tuple(stacked([item[i] for item in items], t) for i, t in enumerate(body.graph.output_types))
