"""Write docs/operators.md from the registry: `make docs`."""

import inspect
from pathlib import Path

from jaxonnx import ops
from jaxonnx._convert.graph.lookup import REVIEWED, schema_of
from jaxonnx._core.registry import REGISTRY

INTRODUCTION = """# Operators

Generated from the registry by `make docs`.

- **Function**: its name in `jaxonnx.ops`; `help()` on it gives the details. Operators without one exist
  only inside models.
- **Compiles**: "yes" runs under `jit` and `vmap`. "host" needs its inputs' values, so it runs between
  compiled segments. "graph" compiles as far as its contents allow; see [control flow](control-flow.md).
  A function named `_with_count` always compiles.
- **Static**: inputs that decide a shape, and so must be known while tracing.
- **Gradient**: whether one reaches any input, in forward and reverse mode.

Constant nodes become stored tensors while loading. The training domain's Gradient operator is not
supported: use `jax.grad`.
"""


def row(domain, op_type, registrations):
    functions = {registration.function for registration in registrations}
    public = [name for name in sorted(ops.__all__) if inspect.unwrap(getattr(ops, name)) in functions]
    public += [f"{name}_with_count" for name in public if f"{name}_with_count" in ops.__all__]
    newest = max(reversed(registrations), key=lambda registration: registration.since)
    first, last = min(r.since for r in registrations), REVIEWED[domain]
    first = next((opset for opset in range(first, last + 1) if schema_of(domain, op_type, opset)), first)
    shown = next(
        (r for r in reversed(registrations) if getattr(r.function, "__name__", "") in public), newest
    )
    cells = [
        op_type,
        ", ".join(f"`{name}`" for name in public),
        f"{first}-{last}" if first < last else str(first),
        "yes" if shown.runs == "compiled" else shown.runs,
        ", ".join(name for name in shown.static if name in shown.inputs),
        "yes" if shown.differentiable else "no",
    ]
    return f"| {' | '.join(cells)} |"


def page():
    lines = [INTRODUCTION]
    for domain in REVIEWED:
        lines += [
            f"## {domain or 'ai.onnx'}",
            "",
            "| Operator | Function | Opsets | Compiles | Static | Gradient |",
        ]
        lines += [
            "|---" * 6 + "|",
            *(row(*key, REGISTRY[key]) for key in sorted(REGISTRY) if key[0] == domain),
            "",
        ]
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("operators.md").write_text(page())
