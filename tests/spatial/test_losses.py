"""Each loss against a computation in float64 by NumPy, SciPy or scikit-learn."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.interpolate import BSpline
from sklearn.metrics import f1_score, mutual_info_score

import jaxonnx
from jaxonnx import spatial
from jaxonnx._core import plain
from jaxonnx.spatial import losses
from tests.free_sizes import assert_exports
from tests.support import assert_close, normal

sweep = partial(pytest.param, marks=pytest.mark.sweep)


def uniform(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).random(shape, np.float32)


def squared_correlations(a, b, window):
    """Window by window, for one channel."""
    result = np.zeros(a.shape)
    for pixel in np.ndindex(a.shape):
        part = tuple(slice(max(i - n // 2, 0), i + n // 2 + 1) for i, n in zip(pixel, window))
        x, y = (np.float64(image[part]).ravel() for image in (a, b))
        result[pixel] = np.corrcoef(x, y)[0, 1] ** 2 if np.ptp(x) and np.ptp(y) else 0
    return result


def test_local_correlation_in_a_volume_with_a_window_for_each_axis_and_a_mask():
    a, mask = normal(2, 2, 4, 5, 6), uniform(2, 4, 5, 6)
    b = a[:1] + normal(1, 2, 4, 5, 6)
    each = np.array([[squared_correlations(x, y, (3, 1, 5)) for x, y in zip(item, b[0])] for item in a])
    expected = [1 - np.average(item.mean(0), weights=weights) for item, weights in zip(each, mask)]
    assert_close(losses.local_correlation(a, b, mask=mask, window=(3, 1, 5)), expected)


def test_local_correlation_keeps_its_digits_on_raw_ct_values_and_at_any_scale():
    tissue = np.arange(24) >= 12
    a = np.where(tissue, 1000 + normal(1, 1, 16, 24), -1000).astype(np.float32)
    b = np.where(tissue, a + normal(1, 1, 16, 24, seed=1), -1000).astype(np.float32)

    def total(a, b):
        return losses.local_correlation(a, b, window=5).sum()

    both = jax.jit(jax.value_and_grad(total, (0, 1)))
    value, gradients = both(a, b)
    assert_close(value, 1 - squared_correlations(a[0, 0], b[0, 0], (5, 5)).mean())
    assert_close(both(a * 2**-30, b * 2**20)[0], value)
    assert np.all(np.asarray(gradients)[..., :6] == 0)  # only flat windows reach there
    for blank in (0, 1000):
        value, at_blank = both(np.full_like(a, blank), np.full_like(a, blank))
        assert value == 1 and not np.any(at_blank)

    direction, step = normal(*a.shape, seed=2, dtype=np.float64) * tissue, 1e-5
    ahead, behind = (squared_correlations((a + t * direction)[0, 0], b[0, 0], (5, 5)) for t in (step, -step))
    assert_close((gradients[0] * np.float32(direction)).sum(), (behind - ahead).mean() / 2 / step, 1e-3, 0)


def test_mutual_information_of_distant_levels_is_scikit_learn_s():
    a = np.random.default_rng(0).integers(0, 4, (2, 1, 20, 30))
    b = np.where(uniform(*a.shape) < 0.7, 3 - a, 0)
    expected = [-mutual_info_score(x.ravel(), y.ravel()) for x, y in zip(a, b)]
    assert_close(losses.mutual_information(a, b, value_range=(0, 3)), expected)


@pytest.mark.parametrize("most", [2**19, 12 * 7], ids=["at once", "in parts"])
def test_mutual_information_spreads_each_value_by_a_cubic_b_spline(most, monkeypatch):
    monkeypatch.setattr(losses, "_MOST_BIN_WEIGHTS", most)
    a, mask = normal(1, 1, 3, 4, 5), uniform(1, 3, 4, 5)
    b = a**2 - 1
    spline = BSpline.basis_element(np.arange(-2.0, 3), extrapolate=False)
    first, second = (
        np.nan_to_num(spline((x.reshape(-1, 1).clip(-2, 2) + 2) * 2 - np.arange(-1.5, 10))) for x in (a, b)
    )
    joint = (first.T * mask.ravel()) @ second / mask.sum()
    seen, apart = joint > 0, np.outer(joint.sum(1), joint.sum(0))
    found = jax.jit(partial(plain(losses.mutual_information), bins=8, value_range=(-2, 2)))(a, b, mask)
    assert_close(found, [-(joint[seen] * np.log(joint[seen] / apart[seen])).sum()])


def test_dice_is_the_mean_f1_score_and_a_label_that_neither_has_is_perfect():
    a, b = np.random.default_rng(0).integers(0, 3, (2, 2, 5, 6))
    mask = uniform(2, 5, 6) < 0.7
    score = partial(f1_score, labels=range(4), average="macro", zero_division=1)
    expected = [1 - score(x[kept], y[kept]) for x, y, kept in zip(a, b, mask)]
    assert_close(losses.dice(np.eye(4)[a], np.eye(4)[b], mask=mask, channels_last=True), expected)


@pytest.mark.parametrize(("order", "loss"), [(1, losses.smoothness), (2, losses.bending_energy)])
def test_a_flow_s_differences_are_numpy_s_in_the_units_of_the_spacing(order, loss):
    flow, spacing = normal(2, 4, 5, 6, 3), np.array([3, 1, 0.5])

    def term(axes):
        change = flow * spacing[::-1]
        for axis in axes:
            change = np.diff(change, axis=1 + axis) / spacing[axis]
        return (change**2).mean((1, 2, 3, 4))

    expected = np.mean([term(axes) for axes in itertools.product(range(3), repeat=order)], 0)
    assert_close(loss(flow, spacing=spacing), expected)


def test_an_affine_flow_does_not_bend():
    flow = spatial.affine_grid(0.3, [1.2, 0.7], shape=(6, 7)) - spatial.identity_grid((6, 7))
    assert losses.bending_energy(flow)[0] < 1e-12 and losses.smoothness(flow)[0] > 0.01


IMAGE, FLOW = (2, 2, 4, 5), (2, 4, 5, 2)
CASES = {
    "local_correlation": (partial(losses.local_correlation, window=3), [IMAGE, IMAGE]),
    "mutual_information": (partial(losses.mutual_information, bins=6), [IMAGE, IMAGE]),
    "dice": (losses.dice, [IMAGE, IMAGE]),
    "smoothness": (losses.smoothness, [FLOW]),
    "bending_energy": (partial(losses.bending_energy, spacing=(2, 1)), [FLOW]),
}


def case(name):
    loss, shapes = CASES[name]
    return loss, [uniform(*shape, seed=i) for i, shape in enumerate(shapes)]


@pytest.mark.sweep_except("dice", "smoothness")
@pytest.mark.parametrize("name", CASES)
def test_what_a_mask_leaves_out_may_be_nan(name):
    loss, inputs = case(name)
    mask = np.zeros((2, 4, 5), bool)
    mask[0, :3] = True
    is_kept = mask[..., None] if len(inputs) == 1 else mask[:, None]

    @jax.jit
    def with_gradient(x):
        values, pull_back = jax.vjp(lambda x: loss(x, *inputs[1:], mask=mask), x)
        return values, jnp.where(is_kept, pull_back(jnp.ones(2))[0], 0)

    values, gradient = with_gradient(np.where(is_kept, inputs[0], np.float32("nan")))
    assert np.isfinite(gradient).all() and values[1] == 0 != values[0]
    assert_close([values, gradient], with_gradient(inputs[0] * is_kept))


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_two_derivatives_in_both_modes_and_vmap(name):
    loss, inputs = case(name)
    with jax.enable_x64():

        def total(t):
            return loss(
                *(np.float64(x) + t * normal(*x.shape, seed=i, dtype=float) for i, x in enumerate(inputs))
            ).sum()

        both = jax.jit(jax.vmap(lambda t: jax.jvp(jax.value_and_grad(total), (t,), (1.0,))))
        values, derivatives = np.array(both(np.array([-1e-6, 0, 1e-6])))
    assert_close(derivatives[:, 1], (values[:, 2] - values[:, 0]) / 2e-6, 1e-5, 1e-6)
    assert_close(values[1, 1], derivatives[0, 1], 1e-9, 1e-9)


@pytest.mark.parametrize("name", ["dice", *map(sweep, sorted(CASES.keys() - {"dice"}))])
def test_half_precision_is_summed_in_float32(name):
    loss, inputs = case(name)
    narrow = [x.astype(jnp.bfloat16) for x in inputs]
    assert_close(loss(*narrow), loss(*(x.astype(np.float32) for x in narrow)), 1e-6, 1e-6)


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_a_loss_and_its_gradient_take_symbolic_sizes(name):
    loss, shapes = CASES[name]
    assert_exports(loss, ["n, h, w, 2"] if len(shapes) == 1 else ["n, 2, h, w"] * 2, [(2, 4, 3)])


X = np.zeros((2, 1, 4, 5), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: losses.local_correlation(X, X, window=4), "an odd length"),
        (lambda: losses.local_correlation(X, X, window=(3, 3, 3)), "each of the 2 axes"),
        (lambda: losses.local_correlation(X, X[..., 1:]), "same channels and sizes"),
        (lambda: losses.local_correlation(X, X, mask=X), r"\(N, 4, 5\)"),
        (lambda: losses.mutual_information(X, X, bins=1), "bins=1"),
        (lambda: losses.mutual_information(X, X, value_range=(1, 1)), "low < high"),
        (lambda: losses.dice(X, np.full(X.shape, 3)), "one_hot"),
        (lambda: losses.smoothness(X), "flow of shape"),
        (lambda: losses.smoothness(np.zeros(FLOW), spacing=(1, 0)), "above 0"),
        (lambda: losses.bending_energy(np.zeros(FLOW), spacing=(1, 1, 1)), "array order"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(jaxonnx.InvalidError, match=message):
        call()
