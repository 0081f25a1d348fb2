"""Special functions, bits, linear algebra, complex numbers and random numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax

import jaxonnx
from tests.export.checking import assert_exports, assert_same, in_onnxruntime, op_types
from tests.support import assert_close, normal

SPREAD = np.array(
    [1e-20, 1e-6, 0.01, 0.3, 0.9, 0.999, 1, 1.001, 2, 2.5, 4.9, 5.1, 7.9, 8.1, 40, 1e4, -0.3, -2.5]
)
EDGES = np.float32(
    [0, -0.0, 1, -1.5, 1e-45, 1e-39, 1.1754944e-38, 6e-8, 65504, 3.4e38, np.inf, -np.inf, np.nan]
)
WHOLE = np.int32([1, -1, 7, 2**31 - 1, 123456789, 0x7F800000, -(2**31), 0])


def run(function, *arrays, **options):
    return in_onnxruntime(jaxonnx.export(function, *arrays, **options), *arrays)


def as_stored(x):
    """A complex array or a key as the file holds it."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(x)
    return np.stack([np.real(x), np.imag(x)], -1) if x.dtype.kind == "c" else x


def assert_exports_pairs(function, *arrays, specs=None, tolerance=1e-5, **options):
    model = jaxonnx.export(function, *(specs or arrays), **options)
    expected = jax.tree.leaves(jax.jit(function)(*arrays))
    assert_same(model, list(map(as_stored, arrays)), list(map(as_stored, expected)), tolerance)
    return model


@pytest.fixture(autouse=True)
def _standard_promotion():
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.mark.sweep_except("float32")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-11)])
def test_special_functions_against_scipy(dtype, tolerance):
    names, x = ["gammaln", "digamma", "erfinv", "erf", "erfc", "i0e", "i1e", "expit"], SPREAD.astype(dtype)
    with jax.enable_x64(dtype == "float64"):
        actual = run(lambda x: [getattr(jax.scipy.special, name)(x) for name in names], x)
    for name, y in zip(names, actual):
        expected = getattr(scipy.special, name)(x.astype(float))
        np.testing.assert_allclose(y, expected, tolerance, 1e-37, err_msg=name)


@pytest.mark.sweep
def test_special_functions_of_several_arguments_against_scipy():
    a, b, x = (
        v.astype(np.float32) for v in np.meshgrid([0.01, 1, 2.5, 30], [0.1, 1, 4, 25], [0, 0.3, 0.99, 1])
    )

    def function(special, a, b, x):
        tails = special.gammainc(a, b * x), special.gammaincc(a, b * x), special.betainc(a, b, x)
        return [*tails, special.zeta(a + 1.5, b + 1), special.polygamma(2, b)]

    actual = run(lambda *arrays: function(jax.scipy.special, *arrays), a, b, x)
    assert_close(actual, function(scipy.special, *(v.astype(float) for v in (a, b, x))), 1e-4, 1e-6)


@pytest.mark.sweep
def test_float64_where_onnx_runtime_has_only_float32():
    names = ["tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "arcsinh", "arccosh", "arctanh"]
    with jax.enable_x64(), np.errstate(all="ignore"):
        actual = run(lambda x: [getattr(jnp, name)(x) for name in names], SPREAD)
        assert_close(actual, [getattr(np, name)(SPREAD) for name in names], 1e-13, 0)

        def convolved(x, w):
            y = lax.conv_general_dilated(
                x, w, (2, 1), [(1, 2), (0, -1)], (1, 2), (2, 1), feature_group_count=2
            )
            return jax.nn.gelu(y, approximate=False), lax.reduce_window(
                y, 0.0, lax.add, [1, 1, 2, 2], [1] * 4, "SAME"
            )

        assert_exports(
            convolved, normal(2, 4, 6, 5, dtype=float), normal(6, 2, 2, 3, dtype=float), tolerance=1e-13
        )


def test_functions_that_later_releases_of_jax_have_as_primitives():
    x = np.float32([2**-20, 0.25, 0.5, 0.999, 1, 8, 1000.5, 2**100])
    wide = x.astype(float)
    expected = {
        "log2": np.log2(wide),
        "log2p1": np.log2(1 + wide),
        "exp2m1": np.expm1(np.minimum(wide, 128) * np.log(2)) * np.where(wide > 128, np.inf, 1),
        "sinpi": np.sin(np.pi * (wide % 2)),
        "cospi": np.cos(np.pi * (wide % 2)),
        "atanpi": np.arctan(wide) / np.pi,
        "one_minus_square": np.where(wide > 1e20, -np.inf, 1 - wide**2),
    }
    functions = {name: getattr(lax, name) for name in expected if hasattr(lax, name)} | {"log2": jnp.log2}
    actual = run(lambda x: [function(x) for function in functions.values()], x)
    assert_close(actual, [expected[name] for name in functions], 1e-6, 1e-15)


def test_the_bits_of_floats():
    def function(x, whole):
        floats = whole.view(np.float32), whole.view(np.float16), whole.view(np.uint8).view(np.float32)
        return x.view(np.int32), x.view(np.uint8), x.astype(np.float16).view(np.uint16), *floats

    with np.errstate(over="ignore"):
        assert_close(run(function, EDGES, WHOLE), function(EDGES, WHOLE), 0, 0)
        assert_close(run(jnp.nextafter, EDGES, EDGES[::-1]), [np.nextafter(EDGES, EDGES[::-1])], 0, 0)


@pytest.mark.sweep_except("uint8")
@pytest.mark.parametrize("dtype", ["int32", "uint32", "int16", "uint8"])
def test_bit_counts_and_reductions_of_integers(dtype):
    def function(x):
        reductions = [
            f(x[:5], (0,)) for f in (lax.reduce_prod, lax.reduce_and, lax.reduce_or, lax.reduce_xor)
        ]
        return (
            lax.population_count(x),
            lax.clz(x),
            lax.mulhi(x, x[::-1]),
            reductions,
            lax.reduce_xor(x > 1, (0,)),
        )

    assert_exports(function, WHOLE.astype(dtype), opsets=[18])


@pytest.mark.sweep
def test_rounding_to_narrow_types():
    x = np.float32([0.3, -1e-3, 247, 248, 463, 464, 465, -479, 61439, 61440, 1e9, np.inf, np.nan])
    narrow = jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float8_e4m3fnuz, jnp.int4

    def function(x):
        return [x.astype(dtype).astype(np.float32) for dtype in narrow], lax.reduce_precision(x, 5, 3)

    assert_exports(function, x, opsets=[22], tolerance=0)


def test_solving_against_numpy():
    a = np.roll(3 * np.eye(4, dtype=np.float32), 1, 0) + normal(3, 4, 4) / 2
    a[:, 0, 0] = 0  # so that elimination must exchange rows

    def function(linalg, a):
        return linalg.solve(a, a.mT), linalg.det(a), linalg.cholesky(a @ a.mT), *linalg.qr(a[:, :, :3])

    model = jaxonnx.export(lambda a: function(jnp.linalg, a), ("n", 4, 4))
    assert_close(in_onnxruntime(model, a), function(np.linalg, a), 1e-4, 1e-5)


@pytest.mark.sweep
def test_factors_and_triangular_systems():
    def function(a):
        linalg, options = lax.linalg, [(True, True, True), (True, False, False), (False, True, False)]
        return (
            [linalg.triangular_solve(a, a.mT, left_side=s, lower=w, transpose_a=t) for s, w, t in options],
            (linalg.lu(a[:, :2]), linalg.lu(a * 0), linalg.cholesky(a), linalg.qr(a[:, :2])),
            linalg.tridiagonal_solve(a[:, 0].at[:, 0].set(0), a[:, 1], a[:, 2].at[:, -1].set(0), a),
            (linalg.cholesky_update(jnp.eye(3), a[0, 0]), linalg.householder_product(a, a[:, 0, :2])),
        )

    assert_exports(function, ("n", 3, 3), opsets=[17], sizes=[2], tolerance=1e-4)


@pytest.mark.sweep_except("3")
@pytest.mark.parametrize("size", [1, 2, 3, 8, 24])
def test_eigh_and_svd_of_repeated_tiny_and_huge_values(size):
    steps = np.arange(size)
    values = np.stack(
        [normal(size), np.logspace(0, -9, size), steps % 2, steps < 1, 1e25 * (1 + steps / 1e3)]
    )
    left, right = (np.linalg.qr(normal(5, n, size, seed=n))[0] for n in (size, size + 2))
    symmetric, wide = ((left * values[:, None] @ other.mT).astype(np.float32) for other in (left, right))
    w, v, u, s, vt = run(lambda a, b: (jnp.linalg.eigh(a), jnp.linalg.svd(b)), symmetric, wide)
    scale = np.abs(values).max(1, keepdims=True).clip(1e-9)
    assert_close([w / scale, s / scale], [np.sort(values) / scale, -np.sort(-np.abs(values)) / scale])
    for q in v, u, vt:
        assert_close(q @ q.mT, np.broadcast_to(np.eye(q.shape[1]), q.shape))
    products = v * (w / scale)[:, None] @ v.mT, u * (s / scale)[:, None] @ vt[:, :size]
    assert_close(products, [symmetric / scale[..., None], wide / scale[..., None]])


@pytest.mark.sweep
def test_complex_arithmetic():
    def function(z):
        names = "conj abs sign exp expm1 log sqrt sin cos tan tanh angle square cumsum prod"
        products = z**2.5, z**-2, z[1:] / z[:0:-1], z @ z.T, jnp.linalg.inv(z[:, 1:]), jnp.log1p(z / 2)
        moved = (
            z[jnp.abs(z).argmax(0)],
            jnp.where(z.real > 0, z, 1j),
            z.at[0].add(1j),
            jnp.pad(z, 1),
            z == z[::-1],
        )
        looped = lax.scan(lambda total, row: (total * row, total), z[1], z)
        return [getattr(jnp, name)(z) for name in names.split()], products, moved, looped

    z = normal(3, 4) + 1j * normal(3, 4, seed=1)
    z[0, :2] = 2, -1
    assert_exports_pairs(function, z, tolerance=1e-4)


@pytest.mark.sweep_except("7")
@pytest.mark.parametrize("length", [1, 7, 16, 1000])
def test_fourier_transforms_against_numpy(length):
    def function(fft, x, z):
        return fft.rfft(x), fft.fft2(x), fft.ifft(z), fft.irfft(z, length), fft.irfft2(z, x.shape[1:])

    x = normal(2, 3, length) / length**0.5
    z = x + 1j * x[::-1]
    specs = ("n", 3, length), jax.ShapeDtypeStruct(("n", 3, length), np.complex64)
    model = jaxonnx.export(lambda x, z: function(jnp.fft, x, z), *specs)
    assert_close(in_onnxruntime(model, x, as_stored(z)), list(map(as_stored, function(np.fft, x, z))))
    assert "DFT" in op_types(model)


def test_complex_weights_train():
    weights = jnp.asarray(normal(3) + 1j * normal(3, seed=1))
    model = assert_exports(lambda x: jnp.fft.irfft(jnp.fft.rfft(x) * weights), ("n", 4), sizes=[2])
    assert_close(model.params, {"weights": as_stored(weights)})


def test_uniform_numbers_are_jax_s_bit_for_bit():
    def function(key, x):
        return jax.random.uniform(key, x.shape), jax.random.split(key)

    assert_exports_pairs(
        function, jax.random.key(7), normal(5), specs=[jax.random.key(0), ("n",)], tolerance=0
    )


@pytest.mark.sweep
@pytest.mark.parametrize("is_partitionable", [True, False])
def test_other_draws(is_partitionable):
    random, held = jax.random, jax.random.key(1)

    def function(key, seed):
        keys = random.split(random.fold_in(random.key(seed), 3), 3)
        looped = lax.scan(
            lambda key, _: (random.split(key)[0], random.bits(key, (3,), np.uint8)), key, length=2
        )
        return (
            jax.vmap(random.normal)(keys),
            random.randint(key, (5,), 0, 77),
            keys == held,
            looped,
        )

    with jax.threefry_partitionable(is_partitionable):
        assert_exports_pairs(function, random.PRNGKey(3), np.int32(5))


@pytest.mark.sweep
def test_draws_by_rejection():
    def function(key, shapes):
        return jax.random.gamma(key, shapes), jax.random.loggamma(key, shapes)

    assert_exports_pairs(function, jax.random.key(3), np.float32([[0.1, 0.9, 1], [1.1, 7, 300]]).repeat(9, 0))


def test_a_stream_of_keys_is_refused():
    from flax import nnx

    class Noisy(nnx.Module):
        def __init__(self):
            self.rngs = nnx.Rngs(0)

        def __call__(self, x):
            return x + self.rngs.normal(x.shape)

    with pytest.raises(jaxonnx.UnsupportedError, match=r"the same in every run of the file\. Pass the key"):
        jaxonnx.export(Noisy(), (2,))
