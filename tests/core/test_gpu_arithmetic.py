"""Programs for a GPU keep the file's arithmetic. Compiling them takes the plugin of `make gpu-programs`."""

import importlib.util
import re

import jax
import numpy as np
import pytest

import jaxonnx
from tests.support import parse

X = np.ones(8, np.float32)
# Nodes that XLA would simplify, and an instruction that would go.
CASES = {
    "e = Exp(x) y = Log(e)": "exponential",
    "a = Exp(x) b = Exp(z) y = Mul(a, b)": "multiply",
    "m = Less(z, x) f = Cast<to = 1>(m) y = Mul(f, x)": "multiply",
    "s = Sqrt(x) y = Mul(s, s)": "sqrt",
    "h = Cast<to = 10>(x) y = Cast<to = 1>(h)": "convert",
    "h = Cast<to = 16>(x) y = Cast<to = 1>(h)": "convert",
}


def function_of(nodes):
    model = jaxonnx.load(parse(f"g (float[8] x, float[8] z) => (float[8] y) {{ {nodes} }}"))
    return lambda x, z: model(x, z)


@pytest.mark.parametrize("nodes", CASES)
def test_the_guard_is_a_selection_and_no_barrier(nodes):
    text = jax.jit(function_of(nodes)).trace(X, X).lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.select" in text and "barrier" not in text and "reduce_precision" not in text


@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs JAX's CUDA plugin")
@pytest.mark.parametrize(
    ("nodes", "kept"), [*CASES.items(), ("h = Cast<to = 17>(x) y = Cast<to = 1>(h)", "convert")]
)
def test_the_compiler_keeps_the_steps(nodes, kept):
    from benchmarks.h100 import compile_for_h100

    program = compile_for_h100(function_of(nodes), X, X)
    assert kept in re.findall(r" = \S+ ([a-z-]+)\(", program.text)
    assert program.kernels == 1 or "to = 17" in nodes
