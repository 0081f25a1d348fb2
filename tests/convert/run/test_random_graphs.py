"""Seeded random graphs against ONNX Runtime.

Floats hold whole numbers, so that rounding hides nothing and moves no floor or maximum. The inputs have more
than the 64 elements at which they would turn static.
"""

import jax
import numpy as np
import pytest

import jaxonnx
from tests.support import assert_close, parse, run_onnxruntime


class RandomGraph:
    """Each step adds a float or an int64 vector as long as the inputs."""

    def __init__(self, seed):
        self.rng, self.lines, self.stored = np.random.default_rng(seed), [], {}
        self.length = int(self.rng.integers(65, 100))
        self.floats, self.integers, self.has_start_from_data = ["x"], ["n"], False

    def node(self, op, *inputs):
        name = f"v{len(self.stored)}"
        self.stored[name] = None
        self.lines.append(
            f"{name} = {op}({', '.join(i if isinstance(i, str) else self.literal(i) for i in inputs)})"
        )
        return name

    def literal(self, value):
        name = f"c{len(self.stored)}"
        self.stored[name] = np.float32(value) if isinstance(value, float) else np.int64(value)
        return name

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def number(self, low, high):
        return int(self.rng.integers(low, high))

    def add_float(self, name):
        self.floats.append(self.node("Mod<fmod=1>", name, 251.0))

    def arithmetic(self):
        op = self.pick(["Add", "Sub", "Mul", "Max", "Min"])
        other = self.pick([self.pick(self.floats), float(self.number(-50, 50))])
        self.add_float(self.node(self.pick(["Relu", "Neg", "Abs"]), self.node(op, self.floats[-1], other)))

    def exact_quotient(self):
        divisor = float(self.pick([41, 47, 55, 61, 82]))
        self.add_float(
            self.node("Floor", self.node("Div", self.node("Mul", self.floats[-1], divisor), divisor))
        )

    def guarded_logarithm(self):
        share = self.node("Min", self.node("Abs", self.pick(self.floats)), 1.0)
        logarithm = self.node("Log", self.node("Add", self.node("Sub", 1.0, share), 1e-10))
        self.add_float(self.node("Add", self.floats[-1], self.node("Round", logarithm)))

    def hash(self):
        mixed = self.node("Add", self.integers[-1], self.node("Cast<to=7>", self.pick(self.floats)))
        wide = self.node(self.pick(["Div", "Sub"]), self.node("Mul", mixed, self.number(2**33, 2**40)), 7)
        self.integers.append(self.node("Mod", wide, self.number(1000, 2**20)))
        self.add_float(self.node("Add", self.floats[-1], self.node("Cast<to=1>", self.integers[-1])))

    def window_sum(self, start, width):
        part = self.node("Slice", self.pick(self.floats), start, self.node("Add", start, [width]))
        return self.node(
            "Add", self.node("ReduceSum", part), self.node("Cast<to=1>", self.node("Size", part))
        )

    def window_at_the_peak(self):
        self.has_start_from_data = True
        start = self.node("ArgMax<select_last_index=1>", self.pick([*self.floats, *self.integers]))
        self.add_float(self.node("Add", self.floats[-1], self.window_sum(start, self.number(1, 60))))

    def loop(self):
        """A float and a hash are carried over windows, of which the last may be short."""
        outer, self.lines, tag = self.lines, [], len(self.stored)
        stride = self.number(10, 40)
        start = self.node("Mul", f"i{tag}", [stride])
        total = self.node(
            "Mod<fmod=1>", self.node("Add", f"a{tag}", self.window_sum(start, self.number(1, 45))), 251.0
        )
        code = self.node(
            "Mod", self.node("Add", self.node("Mul", f"h{tag}", 2**25 + 1), f"i{tag}"), 2**35 + 1
        )
        header = f"(int64 i{tag}, bool go{tag}, float[N] a{tag}, int64[N] h{tag})"
        results = f"(bool {self.node('Identity', f'go{tag}')}, float[N] {total}, int64[N] {code})"
        body, self.lines = f"body{tag} {header} => {results} {{ {' '.join(self.lines)} }}", outer
        trips = self.literal(self.number(0, self.length // stride + 3))
        self.lines.append(
            f'f{tag}, k{tag} = Loop({trips}, "", {self.floats[-1]}, {self.integers[-1]}) <body = {body}>'
        )
        self.floats.append(f"f{tag}")
        self.integers.append(self.node("Mod", f"k{tag}", 99991))

    def build(self):
        steps = [self.arithmetic, self.exact_quotient, self.guarded_logarithm, self.hash, self.loop]
        for _ in range(7):
            self.pick([*steps, *steps, self.window_at_the_peak])()
        y, m = (self.node("Identity", values[-1]) for values in (self.floats, self.integers))
        outputs = f"(float[N] {y}, int64[N] {m})"
        text = f"g (float[N] x, int64[N] n) => {outputs} {{ {' '.join(self.lines)} }}"
        return parse(text, **{name: value for name, value in self.stored.items() if value is not None})


@pytest.mark.sweep_except(3)
@pytest.mark.parametrize("seed", range(30))
def test_a_random_graph_matches_onnxruntime(seed):
    graph = RandomGraph(seed)
    proto = graph.build()
    x, n = graph.rng.integers(-99, 99, (2, graph.length))
    model, feeds = jaxonnx.load(proto), {"x": x.astype(np.float32), "n": n}
    expected = run_onnxruntime(proto, feeds)
    assert_close(model(*feeds.values()), expected, 0, 0)
    if not graph.has_start_from_data:
        assert_close(jax.jit(model)(*feeds.values()), expected, 0, 0)
