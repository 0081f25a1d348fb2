"""Loop: `lax.scan` where the trip count is bounded, `lax.while_loop` where not, else plain Python."""

import contextlib
import itertools
from collections import Counter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._convert.control.forward_only import refusing_reverse_mode
from jaxonnx._convert.control.tracing import all_data, known_state, like, stacked, starting_state, truth
from jaxonnx._convert.graph import Graph
from jaxonnx._convert.run import (
    MAX_REHEARSED,
    Body,
    Iterations,
    SplitLoop,
    Stack,
    as_index,
    as_wide,
    joined,
    release,
    to_data,
)
from jaxonnx._core import (
    Error,
    InvalidError,
    NotKnownError,
    holds_sizes,
    index_type,
    is_float,
    is_integer,
    is_symbolic,
    known,
    on_host,
    register,
    require,
    scalar,
    varying_like,
)

# Exporters write a `while` as a trip count of INT64_MAX or INT32_MAX.
_UNBOUNDED = 2**31 - 1
# A body whose shapes change is traced once for each iteration, up to this many.
_MAX_UNROLLED = 1024
_MAX_PARTS = 16  # scans that one loop is split into, before it is unrolled instead
_TRUE = np.array(True)


@register("Loop", runs="graph", static=("trip_count",), best_known=("cond",), outputs=None)
def loop(trip_count: Any = None, cond: Any = None, *state: Any, body: Body) -> tuple[Any, ...]:
    outputs = len(body.graph.outputs)
    require(outputs > len(state), f"a body with {outputs} outputs", f"at least {len(state) + 1}")
    if holds_sizes(trip_count):
        return _Loop(body, to_data(trip_count), cond, list(state)).up_to_free_size(trip_count.item())
    if on_host(trip_count):
        trip_count = max(scalar(trip_count, "the trip count"), 0)
        trip_count = None if trip_count >= _UNBOUNDED else trip_count
    if trip_count is None and cond is None:
        cond = _TRUE  # only the body's condition can end this loop
    run, context = _Loop(body, trip_count, cond, list(state)), body.outer.context
    if context.run_stepwise or (on_host(cond) and not truth(cond)):
        return run.in_python()
    count, starts_for_sure = (
        trip_count if isinstance(trip_count, int) else None,
        cond is None or on_host(cond),
    )
    try:
        if count is not None and starts_for_sure:
            with contextlib.suppress(_MayStopEarly):
                return run.exactly(count)
        return run.until_false(context.max_loop_iterations if count is None else count)
    except Error as error:
        is_fault = not isinstance(error, NotKnownError)
        if is_fault and starts_for_sure and (trip_count is None or count):
            raise
        if count is not None and count <= _MAX_UNROLLED and not run.may_stop_early:
            return run.in_python()
        if is_fault:  # the body may fail only on values for which it never runs
            raise NotKnownError(f"the body cannot be traced ({error}). Call the model outside jit") from error
        raise


class _MayStopEarly(Exception):
    pass


class _Loop:
    def __init__(self, body: Body, trip_count: Any, cond: Any, state: list[Any]) -> None:
        self.body, self.trip_count, self.state = body, trip_count, state
        self.context = body.outer.context
        self.conditional = cond is not None  # without one, the body's condition is ignored
        self.cond = _TRUE if cond is None else cond
        self.may_stop_early = False

    def step(
        self, index: Any, cond: Any, state: list[Any], traced: bool, loop: Iterations | None = None
    ) -> tuple[Any, list[Any], list[Any]]:
        going, *results = self.body(
            as_wide(index), cond, *state, step=as_index(index), traced=traced, loop=loop
        )
        return going if self.conditional else _TRUE, results[: len(state)], results[len(state) :]

    def iterations(self, part: range, can_split: bool) -> Iterations | None:
        if part.stop > MAX_REHEARSED:
            return None
        inputs, outputs = self.body.graph.inputs, self.body.graph.outputs
        counter = dict.fromkeys(inputs[:1], np.arange(part.stop, dtype=np.int64))
        return Iterations(part, counter, known_state(inputs[2:], self.state, outputs[1:]), can_split)

    def exactly(self, count: int) -> tuple[Any, ...]:
        """Scan a body that never stops early: in several parts, if a window in it changes its length."""
        borders = {0, count}
        while len(borders) <= _MAX_PARTS + 1:
            try:
                state, parts = self.state, []
                for first, stop in itertools.pairwise(sorted(borders) if count else (0, 0)):
                    indices = jnp.arange(first, stop, dtype=index_type())
                    state, rows = self.scan(indices, state, self.iterations(range(first, stop), True))
                    parts.append(rows)
                return (
                    *state,
                    *(jnp.concatenate(rows) if len(rows) > 1 else rows[0] for rows in zip(*parts)),
                )
            except SplitLoop as request:
                if request.depth != len(self.context.loops):
                    raise
                borders.update(request.borders)
        raise NotKnownError("a Slice in the loop keeps changing its length. Call the model outside jit")

    def up_to_free_size(self, size: Any) -> tuple[Any, ...]:
        """A trip count that is symbolic still gives a scan."""
        count = jax.core.max_dim(size, 0)
        if on_host(self.cond) and truth(self.cond):
            with contextlib.suppress(_MayStopEarly):
                state, rows = self.scan(jnp.arange(count, dtype=index_type()), self.state, None)
                return (*state, *rows)
        return self.until_false(count)

    def scan(self, indices: Any, state: list[Any], loop: Iterations | None) -> tuple[list[Any], list[Any]]:
        """What the body appends to a sequence is a scan output."""
        growing = _growing_sequences(self.body.graph, len(state))
        start: list[Any] = [[] if i in growing else value for i, value in enumerate(state)]

        def step(state: list[Any], index: Any) -> tuple[list[Any], Any]:
            going, new, rows = self.step(index, self.cond, state, True, loop)
            if not (on_host(going) and truth(going)):
                raise _MayStopEarly
            appended = {i: Stack.of(new[i]) for i in growing}
            if None in appended.values():
                raise NotKnownError("the loop appends tensors of different shapes")
            kept: list[Any] = [[] if i in growing else value for i, value in enumerate(new)]
            return like(kept, state, self.context), (all_data(rows), appended)

        last, (rows, appended) = lax.scan(step, starting_state(start, self.body), indices)
        for i, stack in appended.items():
            last[i] = joined(state[i], Stack(lax.collapse(stack.array, 0, 2)))
        return last, rows

    def until_false(self, bound: int | None) -> tuple[Any, ...]:
        """Run while the condition holds. With a `bound` it is a scan, which differentiates."""
        self.may_stop_early = True
        if len(self.body.graph.outputs) > len(self.state) + 1:
            raise NotKnownError(
                "the length of the loop's scan outputs depends on values. "
                "Call the model outside jit, vmap and scan"
            )
        trips = as_index(self.trip_count)
        loop = None if bound is None or is_symbolic(bound) else self.iterations(range(bound), False)

        def running(carry: tuple[Any, Any, list[Any]]) -> Any:
            index, going, _ = carry
            return going if trips is None else going & (index < jnp.reshape(trips, ()).astype(index.dtype))

        def step(carry: tuple[Any, Any, list[Any]]) -> tuple[Any, Any, list[Any]]:
            index, _, state = carry
            going, new, _ = self.step(index, np.full(np.shape(self.cond), True), state, True, loop)
            return varying_like((index + 1, to_data(truth(going)), like(new, state, self.context)), carry)

        carry = starting_state((jnp.zeros((), index_type()), truth(self.cond), self.state), self.body, trips)
        self.body.vary_with(carry)
        if bound is None:
            return tuple(refusing_reverse_mode(lax.while_loop(running, step, carry)[2]))
        carry, _ = lax.scan(
            lambda c, _: (lax.cond(running(c), step, lambda c: c, c), None), carry, jnp.zeros((bound, 0))
        )
        if isinstance(trips, int) or is_symbolic(bound):
            return tuple(carry[2])
        overran = running(carry)
        self.context.alarm(self._overrun_message(), overran)
        return tuple(jax.tree.map(lambda value: _spoiled(value, overran), carry[2]))

    def in_python(self) -> tuple[Any, ...]:
        """Unroll while tracing; between stretches, call the compiled body again and again."""
        trips, stepwise = self.trip_count, self.context.run_stepwise is not None
        if not isinstance(trips, int | None):
            trips = scalar(known(trips, "the loop's trip count"), "the trip count")
        cond, state, rows = self.cond, self.state, []
        for index in itertools.count() if trips is None else range(trips):
            if not truth(known(cond, "the loop's condition")):
                break
            if trips is None and index == self.context.max_loop_iterations:
                raise InvalidError(self._overrun_message())
            counter = np.array(index, np.int64)
            if stepwise:  # as data, so that the body compiles once
                counter, state = jax.tree.map(release, (counter, state))
            cond, state, row = self.step(counter, known(cond, "the condition"), state, traced=False)
            rows.append(row)
        types = self.body.graph.output_types[len(state) + 1 :]
        return (*state, *(stacked([row[i] for row in rows], type_) for i, type_ in enumerate(types)))

    def _overrun_message(self) -> str:
        limit = self.context.max_loop_iterations
        return (
            f"a Loop was still running after max_loop_iterations={limit}. Load the model with a higher limit"
        )


def _growing_sequences(body: Graph, count: int) -> set[int]:
    """The positions of the loop's state that the body appends to, and does nothing else with."""
    readers = Counter([*(name for node in body.nodes for name in node.reads), *body.outputs])
    producers = {name: node for node in body.nodes for name in node.outputs}
    growing = set()
    for position, (start, name) in enumerate(zip(body.inputs[2:], body.outputs[1 : count + 1])):
        appends = False
        while readers[name] == 1 and (node := producers.get(name)):
            if node.builtin_type not in ("Identity", "SequenceInsert") or any(node.inputs[2:]):
                break
            appends |= node.builtin_type == "SequenceInsert"
            name = node.inputs[0]
        if appends and name == start and readers[name] == 1:
            growing.add(position)
    return growing


def _spoiled(value: jax.Array, overran: jax.Array) -> jax.Array:
    """Under a user's jit nothing can be raised, so a loop that was cut short gives NaN, gradients too."""
    if is_float(value.dtype):
        return value * jnp.where(overran, jnp.nan, 1).astype(value.dtype)
    if not is_integer(value.dtype):
        return value
    return jnp.where(overran, to_data(np.array(jnp.iinfo(value.dtype).min, value.dtype)), value)
