"""Loop: `lax.scan` where the trip count is bounded, `lax.while_loop` where not, else plain Python."""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._convert.control.early_stopping import refusing_reverse_mode, while_at_most
from jaxonnx._convert.control.tracing import known_state, like, scanned, stacked, starting_state, truth
from jaxonnx._convert.graph import Graph, GraphBreak, needing_value
from jaxonnx._convert.run import Body, Iterations, Stack, as_index, as_wide, joined, release, to_data
from jaxonnx._core import (
    Error,
    InvalidError,
    holds_sizes,
    index_type,
    is_float,
    is_integer,
    is_readable,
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
_MAY_STOP_EARLY = GraphBreak("the body's condition is data")

Results = tuple[Any, ...] | GraphBreak


@register("Loop", runs="graph", static=("trip_count",), best_known=("cond",), outputs=None)
def loop(trip_count: Any = None, cond: Any = None, *state: Any, body: Body) -> Results:
    outputs = len(body.graph.outputs)
    require(outputs > len(state), f"a body with {outputs} outputs", f"at least {len(state) + 1}")
    if holds_sizes(trip_count):
        return _Loop(body, to_data(trip_count), cond, list(state)).compiled(
            jax.core.max_dim(trip_count.item(), 0)
        )
    if on_host(trip_count):
        trip_count = max(scalar(trip_count, "the trip count"), 0)
        trip_count = None if trip_count >= _UNBOUNDED else trip_count
    if trip_count is None and cond is None:
        cond = _TRUE  # only the body's condition can end this loop
    run, context = _Loop(body, trip_count, cond, list(state)), body.outer.context
    if context.run_in_segments or (on_host(cond) and not truth(cond)):
        return run.in_python()
    count = trip_count if isinstance(trip_count, int) else None
    try:
        results = run.compiled(count)
    except Error as error:
        if on_host(run.cond) and (trip_count is None or count) and len(run.borders) <= 2:
            raise
        # The body may fail only on values for which it never runs.
        results = GraphBreak(f"the body cannot be traced ({error}). Call the model outside jit")
    can_unroll = count is not None and count <= _MAX_UNROLLED and not run.may_stop_early
    if isinstance(results, GraphBreak) and not results.split and can_unroll:
        return run.in_python()
    return results


class _Loop:
    def __init__(self, body: Body, trip_count: Any, cond: Any, state: list[Any]) -> None:
        self.body, self.trip_count, self.state = body, trip_count, state
        self.context = body.outer.context
        self.conditional = cond is not None  # without one, the body's condition is ignored
        self.cond = _TRUE if cond is None else cond
        self.may_stop_early = False
        self.borders: list[Any] = []  # the iterations at which a compiled part begins or ends

    def step(
        self, index: Any, cond: Any, state: list[Any], traced: bool, loop: Iterations | None = None
    ) -> tuple[Any, list[Any], list[Any]] | GraphBreak:
        """The next condition, the next state, and a row of each scan output."""
        results = self.body(as_wide(index), cond, *state, step=as_index(index), traced=traced, loop=loop)
        if isinstance(results, GraphBreak):
            return results
        going, *results = results
        return going if self.conditional else _TRUE, results[: len(state)], results[len(state) :]

    def parts(self) -> list[Iterations]:
        inputs, outputs = self.body.graph.inputs, self.body.graph.outputs
        carried, counter = known_state(inputs[2:], self.state, outputs[1:]), next(iter(inputs), "")
        can_split = not is_symbolic(self.borders)
        return [
            Iterations(*ends, counter, {}, carried, can_split) for ends in itertools.pairwise(self.borders)
        ]

    def compiled(self, count: int | None) -> Results:
        """The loop as scans: several, if a window in it changes its length. `count` may be a free size."""
        bound = self.context.max_loop_iterations if count is None else count
        self.borders = [] if bound is None else [0, bound]
        self.may_stop_early = count is None or not (on_host(self.cond) and truth(self.cond))
        while len(self.borders) <= _MAX_PARTS + 1:
            results = self.until_false(count is not None) if self.may_stop_early else self.to_the_end()
            if results is _MAY_STOP_EARLY:
                self.may_stop_early = True
            elif (
                isinstance(results, GraphBreak)
                and results.split
                and results.split[0] == len(self.context.loops)
            ):
                self.borders = sorted({*self.borders, *results.split[1]})
            else:
                return results
        return GraphBreak("a Slice in the loop keeps changing its length. Call the model outside jit")

    def to_the_end(self) -> Results:
        state, parts = self.state, []
        for part in self.parts():
            if isinstance(results := self.scan(state, part), GraphBreak):
                return results
            state, rows = results
            parts.append(rows)
        return (*state, *(jnp.concatenate(rows) if len(rows) > 1 else rows[0] for rows in zip(*parts)))

    def scan(self, state: list[Any], part: Iterations) -> tuple[list[Any], list[Any]] | GraphBreak:
        """What the body appends to a sequence is a scan output."""
        growing = _growing_sequences(self.body.graph, len(state))

        def without_growing(state: list[Any]) -> list[Any]:
            return [[] if i in growing else value for i, value in enumerate(state)]

        def step(state: list[Any], index: Any) -> Any:
            if isinstance(results := self.step(index, self.cond, state, True, part), GraphBreak):
                return results
            going, new, rows = results
            if not (on_host(going) and truth(going)):
                return _MAY_STOP_EARLY
            appended = {i: Stack.of(new[i]) for i in growing}
            if None in appended.values():
                return GraphBreak("the loop appends tensors of different shapes")
            return without_growing(new), (rows, appended)

        indices = jnp.arange(part.first, part.stop, dtype=index_type())
        if isinstance(results := scanned(step, without_growing(state), indices, self.body), GraphBreak):
            return results
        last, (rows, appended) = results
        for i, stack in appended.items():
            last[i] = joined(state[i], Stack(lax.collapse(stack.array, 0, 2)))
        return last, rows

    def until_false(self, has_known_count: bool) -> Results:
        """Run while the condition holds. With a bound it differentiates."""
        if len(self.body.graph.outputs) > len(self.state) + 1:
            return GraphBreak(
                "the length of the loop's scan outputs depends on values. "
                "Call the model outside jit, vmap and scan"
            )
        trips = as_index(self.trip_count)

        def running(carry: tuple[Any, Any, list[Any]], stop: int | None = None) -> Any:
            index, going, _ = carry
            for end in (end for end in (trips, stop) if end is not None):
                going &= index < jnp.asarray(end).reshape(()).astype(index.dtype)
            return going

        def step(part: Iterations | None, carry: tuple[Any, Any, list[Any]]) -> Any:
            index, _, state = carry
            results = self.step(index, np.full(np.shape(self.cond), True), state, True, part)
            if isinstance(results, GraphBreak):
                return results
            if isinstance(new := like(results[1], state, self.context), GraphBreak):
                return new
            return varying_like((index + 1, to_data(truth(results[0])), new), carry)

        carry = starting_state((jnp.zeros((), index_type()), truth(self.cond), self.state), self.body, trips)
        if isinstance(carry, GraphBreak):
            return carry
        self.body.vary_with(carry)
        parts: Sequence[Iterations | None] = self.parts()
        for part in parts or [None]:
            # `jit` keeps the trace, so looking at it first costs no second one.
            traced = jax.jit(functools.partial(step, part), inline=True)
            if isinstance(found := traced.eval_shape(carry), GraphBreak):
                return found
            if part is None:
                return tuple(refusing_reverse_mode(lax.while_loop(running, traced, carry)[2]))
            carry = while_at_most(
                functools.partial(running, stop=part.stop), traced, carry, part.stop - part.first
            )
        if has_known_count:
            return tuple(carry[2])
        overran = running(carry)
        self.context.defer_error(self._overrun_message(), overran)
        return tuple(jax.tree.map(lambda value: _spoiled(value, overran), carry[2]))

    def in_python(self) -> Results:
        """Unroll while tracing; between segments, call the compiled body again and again."""
        trips, cond, state, rows = self.trip_count, self.cond, self.state, []
        if not is_readable(trips):
            return needing_value("the loop's trip count")
        if not isinstance(trips, int | None):
            trips = scalar(known(trips, "the trip count"), "the trip count")
        for index in itertools.count() if trips is None else range(trips):
            if not is_readable(cond):
                return needing_value("the loop's condition")
            if not truth(cond := known(cond, "the condition")):
                break
            if trips is None and index == self.context.max_loop_iterations:
                raise InvalidError(self._overrun_message())
            counter = np.array(index, np.int64)
            if self.context.run_in_segments:  # as data, so that the body compiles once
                counter, state = jax.tree.map(release, (counter, state))
            if isinstance(results := self.step(counter, cond, state, traced=False), GraphBreak):
                return results
            cond, state, row = results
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
    growing = set()
    for position, (start, name) in enumerate(zip(body.inputs[2:], body.outputs[1 : count + 1])):
        appends = False
        while readers[name] == 1 and (node := body.producers.get(name)):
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
