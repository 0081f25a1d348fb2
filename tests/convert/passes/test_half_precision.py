"""Models whose parameters are cast to half precision, and files that are in it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonnx
from tests.support import assert_close, normal, parse

IMAGE = np.random.default_rng(0).random((1, 1, 4, 512), np.float32)
IDENTITY = np.eye(2, 3, dtype=np.float32)[None]
CENTRES = np.stack(
    [*np.meshgrid((np.arange(512) + 0.5) / 256 - 1, [-0.75, -0.25, 0.25, 0.75]), np.ones((4, 512))], -1
)
GEOMETRY = {
    "theta": IDENTITY / 2,
    "base": CENTRES.reshape(1, -1, 3).astype(np.float32),
    "plain": CENTRES[None, ..., :2].astype(np.float32),
    "flow": np.zeros((1, 4, 512, 2), np.float32),
    "shape": [1, 4, 512, 2],
    "once": np.int64(1),
}


def cast(model, dtype):
    return jax.tree.map(lambda p: p.astype(dtype), model.params)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    "nodes",
    [
        "t = Add(theta, theta) s = Shape(x) grid = AffineGrid(t, s) y = GridSample(x, grid)",
        """t = Add(theta, theta) u = Transpose<perm=[0,2,1]>(t) p = MatMul(base, u) grid = Reshape(p, shape)
        y = GridSample(x, grid)""",
        "grid = Add(plain, flow) y = GridSample(x, grid)",
        """grid = Add(plain, flow) y = Loop(once, "", x) <body = b (int64 i, bool c, float[] old)
            => (bool d, float[] new) { d = Identity(c) new = GridSample(old, grid) }>""",
    ],
    ids=["AffineGrid", "a product with the pixels' centres", "a flow", "in a loop"],
)
def test_an_identity_warp_stays_one(nodes, dtype):
    proto = parse(f"g (float[1,1,4,512] x) => (float[1,1,4,512] y) {{ {nodes} }}", **GEOMETRY)
    model = jaxonnx.load(proto, frozen=["*"], trainable=["theta", "flow"])
    assert_close(model.apply(cast(model, dtype), IMAGE), IMAGE, 0, 1e-3)


def test_a_float16_file_samples_exactly_and_keeps_its_declared_types():
    text = """g (float16[1,1,4,512] x, float16[1,2,3] theta) => (float16[] y, float16[] grid) {
        s = Shape(x) grid = AffineGrid(theta, s) y = GridSample(x, grid) }"""
    x = np.float16(np.arange(4 * 512).reshape(1, 1, 4, 512) % 2)
    shifted = np.float16(IDENTITY + [[0, 0, 2**-12], [0, 0, 0]])  # by a sixteenth of a pixel
    y, grid = jaxonnx.load(parse(text))(x, shifted)
    assert (y.dtype, grid.dtype) == (np.float16, np.float16)
    assert_close(y[..., :-1], (15 * x[..., :-1] + x[..., 1:]) / 16, 0, 1e-3)


def test_boxes_are_not_rounded_to_the_type_of_the_features():
    text = """g (float[1,1,4,512] x, float[1,4] box) => (float[] y) {
        features = Mul(x, w) y = RoiAlign<sampling_ratio=1>(features, box, first) }"""
    model = jaxonnx.load(parse(text, w=np.ones(512, np.float32), first=[0]))
    assert_close(
        model.apply(cast(model, jnp.bfloat16), IMAGE, [[401, 1, 402, 2]]), IMAGE[..., 1:2, 401:402], 0.01
    )


UNROLLED = " ".join(f"s{i} = Slice(x, at{i}, at{i + 1}) p{i} = Mul(s{i}, w)" for i in range(300))


@pytest.mark.sweep_except(1)
@pytest.mark.parametrize(
    "nodes",
    [
        """y = Loop(count, "") <body = b (int64 i, bool c) => (bool d, float[2] row) {
            d = Identity(c) item = Gather(x, i) row = Mul(item, w) }>""",
        "y = Scan(x) <num_scan_inputs=1, body = b (float[2] item) => (float[2] row) { row = Mul(item, w) }>",
        """kept, y = Scan(w, x) <num_scan_inputs=1, body = b (float[2] old, float[2] item)
            => (float[2] new, float[2] row) { new = Identity(old) row = Mul(item, old) }>""",
        f"{UNROLLED} y = Concat<axis=0>({', '.join(f'p{i}' for i in range(300))})",
    ],
    ids=["Loop", "Scan", "as a loop's state", "unrolled"],
)
def test_a_weight_that_is_read_many_times_sums_its_cotangents_in_float32(nodes):
    stored = {f"at{i}": [i] for i in range(301)} | {"count": np.int64(300), "w": normal(2)}
    model = jaxonnx.load(
        parse(f"g (float[300,2] x) => (float[300,2] y) {{ {nodes} }}", **stored), trainable="w"
    )
    gradient = jax.jit(jax.grad(lambda p, x: model.apply(p, x).astype(np.float32).sum()))
    assert gradient(cast(model, jnp.bfloat16), np.ones((300, 2), np.float32))["w"].tolist() == [300, 300]
