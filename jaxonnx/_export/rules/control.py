"""Calls, which are inlined, and branches and loops, which become If, Scan and Loop."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxonnx._core import Array, UnsupportedError
from jaxonnx._export.building import Builder
from jaxonnx._export.graph import Scope, Tensor, stored_type, words
from jaxonnx._export.pairs import Value, from_tensor, to_tensor
from jaxonnx._export.rules.elementwise import cast, elementwise
from jaxonnx._export.rules.nodes import may_be_empty
from jaxonnx._export.rules.resizing import as_resize
from jaxonnx._export.translating import Translator, rewrite, rule
from jaxonnx._export.views import View, dense, view

_CALLS = words("""
    call checkpoint closed_call composite custom_jvp_call custom_vjp_call custom_vmap_call eval_jaxpr jit pjit
    remat2 xla_metadata_call
""")


@rule(*_CALLS, folds=False, on="both")
def _call(translator: Translator, *operands: Value, **params: Any) -> list[Value]:
    jaxpr = next(params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in params)
    if params.get("name") == "_resize" and (y := as_resize(translator, jaxpr, *operands)):
        return [y]
    return translator.jaxpr(jaxpr, operands)


@rule("shard_map", folds=False, on="both")
def _on_one_device(translator: Translator, *operands: Value, jaxpr: Any, mesh: Any, **_: Any) -> list[Value]:
    if mesh.size > 1:
        raise UnsupportedError("shard_map over several devices has no ONNX form. Export on a mesh of one")
    return translator.jaxpr(jaxpr, operands)


@rule("custom_linear_solve", folds=False, on="both")
def _solve(
    translator: Translator, *operands: Value, const_lengths: Any, jaxprs: Any, **_: Any
) -> list[Value]:
    first = const_lengths.matvec + const_lengths.vecmat
    return translator.jaxpr(
        jaxprs.solve, [*operands[first : first + const_lengths.solve], *operands[sum(const_lengths) :]]
    )


@rule("call_hi_primitive", on="both")
def _call_of_a_definition(translator: Translator, *operands: Value, out: Any, **params: Any) -> list[Value]:
    """JAX keeps some of its own functions whole in a jaxpr, such as `searchsorted` in later releases."""
    whole = params["_prim"]
    return translator.call(
        lambda *arrays: whole.expand(*jax.tree.unflatten(whole.in_tree, arrays)), *operands
    )


# Equinox's primitives for loops under `vmap`
rewrite("unvmap_all")(lambda x, **_: x.all())
rewrite("unvmap_any")(lambda x, **_: x.any())
rewrite("unvmap_max")(lambda x, **_: x.max())
rewrite("select_if_vmap")(lambda which, chosen, other, **_: chosen)


@rule("platform_index")
def _platform(translator: Translator, *, out: Any, platforms: Sequence[Any]) -> View:
    """The file may run anywhere, so it gets the default branch, or else the CPU's."""
    serving = [i for i, names in enumerate(platforms) if names is None or "cpu" in names]
    if not serving:
        raise UnsupportedError("platform_dependent has no default branch")
    return view(translator.builder.constant(serving[-1], out.dtype))


def _subgraph(builder: Builder, types: Sequence[Any], body: Callable[..., Sequence[Value]]) -> Scope:
    with builder.inside(Scope([Tensor(*stored_type(t)) for t in types])) as scope:
        inputs = [from_tensor(builder, x, t.dtype) for x, t in zip(scope.inputs, types)]
        scope.outputs = [to_tensor(builder, y) for y in body(*inputs)]
    return scope


def _results(
    builder: Builder, op_type: str, inputs: Sequence[Tensor | None], out: Any, **given: Any
) -> list[Value]:
    outputs = builder.nodes(op_type, inputs, list(map(stored_type, out)), **given)
    return [from_tensor(builder, y, t.dtype) for y, t in zip(outputs, out)]


def _if(
    builder: Builder, condition: View, out: Any, then: Callable[[], Any], otherwise: Callable[[], Any]
) -> list[Value]:
    branches = {"then_branch": _subgraph(builder, [], then), "else_branch": _subgraph(builder, [], otherwise)}
    return _results(builder, "If", [dense(builder, condition)], out, **branches)


@rule("cond", folds=False, on="both")
def _branch(
    translator: Translator, index: View, *operands: Value, out: Any, branches: Any, **_: Any
) -> list[Value]:
    builder = translator.builder
    if index.tensor.group == "constant":
        return translator.jaxpr(branches[int(np.clip(index.known(), 0, len(branches) - 1))], operands)

    def one_of(first: int, last: int) -> list[Value]:
        if first == last:
            return translator.jaxpr(branches[first], operands)
        middle = (first + last) // 2
        limit = view(builder.constant(middle, index.dtype))
        is_late = cast(builder, index, bool) if middle == 0 else elementwise(builder, "Greater", index, limit)
        return _if(builder, is_late, out, lambda: one_of(middle + 1, last), lambda: one_of(first, middle))

    return one_of(0, len(branches) - 1)


@rule("scan", folds=False, on="both")
def _scan(
    translator: Translator, *operands: Value, out: Any, jaxpr: Any, length: Any, reverse: bool, **_: Any
) -> list[Value]:
    builder, inner = translator.builder, getattr(jaxpr, "jaxpr", jaxpr)
    # The operands are constants, states and sequences. Only sequences have an axis more than in the body.
    scanned = sum(len(x.shape) > v.aval.ndim for x, v in zip(operands, inner.invars))
    carried = sum(t.ndim == v.aval.ndim for t, v in zip(out, inner.outvars))
    shared = len(operands) - scanned - carried

    def body(*items: Value) -> list[Value]:
        return translator.jaxpr(jaxpr, [*operands[:shared], *items[: carried + scanned]])

    def without_steps() -> list[Value]:
        return [*operands[shared : shared + carried], *map(translator.zeros, out[carried:])]

    def with_steps() -> list[Value]:
        inputs, types = (
            [to_tensor(builder, x) for x in operands[shared:]],
            [v.aval for v in inner.invars[shared:]],
        )
        if not scanned:  # Scan counts its steps by a sequence
            inputs.append(builder.expand(builder.constant([0], np.int32), [length]))
            types.append(Tensor(np.dtype(np.int32)))
        how: dict[str, Any] = {"num_scan_inputs": len(inputs) - carried}
        if reverse:
            how["scan_input_directions"] = [1] * (len(inputs) - carried)
            how |= {"scan_output_directions": [1] * (len(out) - carried)} if len(out) > carried else {}
        return _results(builder, "Scan", inputs, out, body=_subgraph(builder, types, body), **how)

    if length == 0:
        return without_steps()
    if may_be_empty(length):  # ONNX Runtime's Scan fails without steps
        return _if(
            builder, view(builder.cast(builder.sizes.scalar(length), bool)), out, with_steps, without_steps
        )
    return with_steps()


@rule("while", folds=False, on="both")
def _loop(
    translator: Translator,
    *operands: Value,
    out: Any,
    cond_jaxpr: Any,
    body_jaxpr: Any,
    cond_nconsts: int,
    **_: Any,
) -> list[Value]:
    builder, first = translator.builder, len(operands) - len(out)
    start = operands[first:]

    def condition(states: Sequence[Value]) -> View:
        return translator.jaxpr(cond_jaxpr, [*operands[:cond_nconsts], *states])[0]

    def goes_on(states: Sequence[Value]) -> View:
        each = condition(states)
        return translator.call(lambda each: each.any(), each)[0] if each.shape else each

    def body(_step: View, _going: View, *states: Value) -> list[Value]:
        new = translator.jaxpr(body_jaxpr, [*operands[cond_nconsts:first], *states])
        if cond_jaxpr.out_avals[0].shape:  # under vmap, the items that have finished stay as they are
            active = condition(states)
            new = [translator.call(_chosen_by_item, active, *pair)[0] for pair in zip(new, states)]
        return [goes_on(new), *new]

    types = [Tensor(np.dtype(np.int64)), Tensor(np.dtype(bool)), *start]
    inputs = [None, *(to_tensor(builder, x) for x in (goes_on(start), *start))]
    return _results(builder, "Loop", inputs, out, body=_subgraph(builder, types, body))


def _chosen_by_item(which: Array, new: Array, old: Array) -> Array:
    return lax.select(lax.broadcast_in_dim(which, new.shape, range(which.ndim)), new, old)
