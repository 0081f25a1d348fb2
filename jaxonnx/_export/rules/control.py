"""Calls, which are inlined, and branches and loops, which become If, Scan and Loop."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxonnx._core import UnsupportedError
from jaxonnx._export.building import Builder
from jaxonnx._export.graph import Scope, Tensor
from jaxonnx._export.rules.elementwise import cast, elementwise
from jaxonnx._export.translating import Translator, rule
from jaxonnx._export.views import View, dense, view


@rule("jit", "pjit", "remat2", "checkpoint", "closed_call", "custom_jvp_call", "custom_vjp_call", folds=False)
def _call(translator: Translator, *operands: View, **params: Any) -> list[View]:
    return translator.jaxpr(params.get("jaxpr") or params["call_jaxpr"], operands)


@rule("custom_vmap_call", folds=False)
def _call_with_own_batching(translator: Translator, *operands: View, call: Any, **_: Any) -> list[View]:
    return translator.jaxpr(call, operands)


@rule("call_hi_primitive")
def _call_of_a_definition(translator: Translator, *operands: View, out: Any, **params: Any) -> list[View]:
    """JAX keeps some of its own functions whole in a jaxpr, such as `searchsorted` in later releases."""
    whole = params["_prim"]
    return translator.call(
        lambda *arrays: whole.expand(*jax.tree.unflatten(whole.in_tree, arrays)), *operands
    )


@rule("platform_index")
def _platform(translator: Translator, *, out: Any, platforms: Sequence[Any]) -> View:
    """The file may run anywhere, so it gets the default branch, or else the CPU's."""
    serving = [i for i, names in enumerate(platforms) if names is None or "cpu" in names]
    if not serving:
        raise UnsupportedError("platform_dependent has no default branch")
    return view(translator.builder.constant(serving[-1], out.dtype))


def _subgraph(builder: Builder, types: Sequence[Any], body: Callable[..., Sequence[View]]) -> Scope:
    with builder.inside(Scope([Tensor(t.dtype, t.shape) for t in types])) as scope:
        scope.outputs = [dense(builder, y) for y in body(*map(view, scope.inputs))]
    return scope


def _results(
    builder: Builder, op_type: str, inputs: Sequence[Tensor | None], out: Any, **given: Any
) -> list[View]:
    return list(map(view, builder.nodes(op_type, inputs, [(t.dtype, t.shape) for t in out], **given)))


@rule("cond", folds=False)
def _branch(
    translator: Translator, index: View, *operands: View, out: Any, branches: Any, **_: Any
) -> list[View]:
    builder = translator.builder
    if index.tensor.group == "constant":
        return translator.jaxpr(branches[int(np.clip(index.known(), 0, len(branches) - 1))], operands)

    def one_of(first: int, last: int) -> list[View]:
        if first == last:
            return translator.jaxpr(branches[first], operands)
        middle = (first + last) // 2
        limit = view(builder.constant(middle, index.dtype))
        is_late = cast(builder, index, bool) if middle == 0 else elementwise(builder, "Greater", index, limit)
        early = _subgraph(builder, [], lambda: one_of(first, middle))
        late = _subgraph(builder, [], lambda: one_of(middle + 1, last))
        return _results(builder, "If", [dense(builder, is_late)], out, then_branch=late, else_branch=early)

    return one_of(0, len(branches) - 1)


@rule("scan", folds=False)
def _scan(
    translator: Translator, *operands: View, out: Any, jaxpr: Any, length: Any, reverse: bool, **_: Any
) -> list[View]:
    builder, inner = translator.builder, getattr(jaxpr, "jaxpr", jaxpr)
    # The operands are constants, states and sequences. Only sequences have an axis more than in the body.
    scanned = sum(len(x.shape) > v.aval.ndim for x, v in zip(operands, inner.invars))
    carried = sum(t.ndim == v.aval.ndim for t, v in zip(out, inner.outvars))
    shared = len(operands) - scanned - carried
    if length == 0:
        empty = [view(builder.constant(0, t.dtype), [], t.shape) for t in out[carried:]]
        return [*operands[shared : shared + carried], *empty]
    inputs = [dense(builder, x) for x in operands[shared:]]
    types = [Tensor(x.dtype, x.shape[i >= carried :]) for i, x in enumerate(inputs)]
    if not scanned:  # Scan counts its steps by a sequence
        inputs.append(builder.expand(builder.constant([0], np.int32), [length]))
        types.append(Tensor(np.dtype(np.int32)))

    def body(*items: View) -> list[View]:
        return translator.jaxpr(jaxpr, [*operands[:shared], *items[: carried + scanned]])

    how: dict[str, Any] = {"num_scan_inputs": len(inputs) - carried}
    if reverse:
        how["scan_input_directions"] = [1] * (len(inputs) - carried)
        how |= {"scan_output_directions": [1] * (len(out) - carried)} if len(out) > carried else {}
    return _results(builder, "Scan", inputs, out, body=_subgraph(builder, types, body), **how)


@rule("while", folds=False)
def _loop(
    translator: Translator,
    *operands: View,
    out: Any,
    cond_jaxpr: Any,
    body_jaxpr: Any,
    cond_nconsts: int,
    **_: Any,
) -> list[View]:
    builder, first = translator.builder, len(operands) - len(out)
    start = operands[first:]

    def condition(states: Sequence[View]) -> View:
        return translator.jaxpr(cond_jaxpr, [*operands[:cond_nconsts], *states])[0]

    def goes_on(states: Sequence[View]) -> View:
        each = condition(states)
        return translator.call(lambda each: each.any(), each)[0] if each.shape else each

    def body(_step: View, _going: View, *states: View) -> list[View]:
        new = translator.jaxpr(body_jaxpr, [*operands[cond_nconsts:first], *states])
        if cond_jaxpr.out_avals[0].shape:  # under vmap, the items that have finished stay as they are
            active = condition(states)
            masks = (
                active.with_axes([*range(len(active.shape)), *[None] * len(x.shape)][: len(x.shape)], x.shape)
                for x in new
            )
            new = [elementwise(builder, "Where", *three) for three in zip(masks, new, states)]
        return [goes_on(new), *new]

    types = [Tensor(np.dtype(np.int64)), Tensor(np.dtype(bool)), *start]
    inputs = [None, *(dense(builder, x) for x in (goes_on(start), *start))]
    return _results(builder, "Loop", inputs, out, body=_subgraph(builder, types, body))
