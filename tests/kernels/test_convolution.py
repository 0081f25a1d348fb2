"""Convolution's tuned formulations against its definition, with fixed and with free sizes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxonnx
from jaxonnx import ops
from jaxonnx._kernels import sliding_window
from jaxonnx._kernels.convolution import bands, conv_channels_last, convolve, dense, depthwise, narrow, strips
from jaxonnx._kernels.convolution.definition import convolve_plainly
from tests.support import assert_close, derivatives, normal, parse, run_onnxruntime

pytestmark = pytest.mark.tuned

# The image, the filters, the strides, the dilations and the pads, under the formulations that they take.
CASES = {
    "by_patches": {
        "pointwise": ((2, 5, 6, 7), (4, 5, 1, 1), (2, 1), (1, 1), (1, 0, 0, 2)),
        "two positions a filter": ((1, 8, 4, 6), (6, 8, 3, 3), (2, 1), (1, 2), (1, 2, 0, 2)),
        "an image that shrinks": ((2, 8, 8, 10), (5, 8, 3, 3), (1, 1), (1, 1), (0, 0, 0, 0)),
    },
    "by_shifts": {
        "the most shifts": ((2, 4, 9, 8), (5, 4, 4, 4), (2, 1), (1, 2), (1, 0, 2, 1)),
        "four filters on long rows": ((1, 1, 2, 33), (4, 1, 2, 2), (1, 1), (1, 1), (0, 1, 0, 0)),
        "few channels in 3-D": ((1, 1, 4, 5, 6), (3, 1, 2, 3, 2), (1, 2, 3), (2, 1, 1), (0, 1, 0, 1, 0, 0)),
    },
    "by_library": {
        "more positions a filter": ((1, 8, 4, 6), (5, 8, 3, 3), (2, 1), (1, 2), (1, 2, 0, 2)),
        "an image that shrinks less": ((2, 8, 8, 11), (5, 8, 3, 3), (1, 1), (1, 1), (0, 0, 0, 0)),
        "dense": ((2, 9, 12, 9), (3, 9, 3, 3), (3, 2), (1, 2), (4, 1, 0, 0)),
        "a strided stem": ((2, 3, 14, 13), (5, 3, 7, 5), (2, 3), (1, 1), (3, 0, 2, 1)),
        "too many shifts": ((2, 1, 90), (5, 1, 65), (4,), (1,), (3, 0)),
        "whole strides": ((2, 6, 9, 11), (3, 6, 4, 3), (2, 3), (1, 1), (1, 0, 2, 1)),
        "strides past the kernel": ((2, 3, 20, 19), (5, 3, 5, 5), (7, 6), (1, 1), (1, 0, 0, 2)),
    },
    "slice_by_slice by_library": {
        "dense in 3-D": ((2, 5, 7, 6, 7), (2, 5, 3, 3, 2), (2, 1, 2), (2, 1, 2), (1, 0, 1, 0, 1, 0)),
        "eight slices": ((1, 5, 10, 3, 3), (5, 5, 8, 2, 1), (2, 1, 1), (1, 1, 1), (1, 0, 0, 0, 0, 1)),
        "too many slices": ((2, 5, 20, 3, 3), (5, 5, 9, 2, 1), (2, 1, 1), (2, 1, 1), (3, 0, 0, 1, 0, 1)),
    },
    "group_by_group by_library": {
        "wide groups": ((2, 66, 6, 7), (6, 33, 3, 3), (2, 1), (1, 1), (1, 1, 1, 0))
    },
    "group_by_group by_shifts": {"groups, far apart": ((2, 10, 40), (6, 5, 3), (17,), (1,), (1, 0))},
    "channel_by_channel": {
        "depthwise": ((2, 3, 9, 10), (3, 1, 3, 2), (2, 3), (2, 1), (5, 0, 1, 1)),
        "a multiplier": ((2, 2, 4, 5, 4), (6, 1, 2, 2, 3), (1, 2, 1), (1, 1, 1), (0, 1, 1, 0, 0, 1)),
        "depthwise and large": ((1, 2, 20, 11), (2, 1, 9, 8), (2, 1), (2, 1), (1, 2, 0, 3)),
        "depthwise and long": ((2, 3, 80), (3, 1, 67), (3,), (1,), (0, 5)),
        "fours, far apart": ((2, 8, 6, 9), (4, 4, 3, 2), (3, 6), (1, 1), (1, 1, 1, 0)),
        "depthwise on long rows": ((1, 2, 3, 33), (2, 1, 2, 2), (1, 1), (1, 1), (0, 1, 0, 0)),
        "fours, last": ((2, 8, 9), (4, 4, 3), (1,), (1,), (1, 1)),
        "a blur": ((2, 2, 9, 8), (4, 2, 7, 5), (1, 2), (1, 1), (3, 0, 2, 1)),
    },
    "along_planes": {
        "the most products": ((2, 16, 6, 7), (6, 8, 3, 3), (1, 1), (1, 2), (1, 3, 0, 0)),
        "depthwise on short rows": ((2, 2, 3, 32), (2, 1, 2, 5), (1, 1), (2, 1), (0, 1, 1, 3)),
        "narrow groups in 3-D": ((2, 4, 5, 4, 7), (6, 2, 2, 2, 3), (2, 1, 3), (2, 1, 1), (0, 3, 1, 3, 0, 0)),
        "narrow groups, last": ((2, 10, 9), (4, 5, 3), (1,), (2,), (5, 0)),
        "strided fours, last": ((2, 8, 9), (4, 4, 3), (2,), (1,), (1, 1)),
    },
    "along_planes by_shifts": {
        "one narrow group": ((2, 2, 5, 6), (3, 2, 3, 3), (1, 1), (1, 1), (0, 2, 1, 0)),
        "five filters on long rows": ((1, 1, 2, 33), (5, 1, 2, 2), (1, 1), (1, 1), (0, 1, 0, 0)),
    },
    "band_by_band": {
        "a stem": ((2, 4, 14, 13), (5, 4, 5, 4), (2, 3), (1, 2), (3, 0, 2, 4)),
        "the widest groups": ((2, 64, 6, 7), (6, 32, 3, 3), (1, 1), (1, 1), (1, 0, 1, 0)),
    },
}
CHANNELS_LAST = {
    "a strided stem",
    "too many shifts",
    "narrow groups, last",
    "strided fours, last",
    "fours, last",
}
GEOMETRY = {name: case for cases in CASES.values() for name, case in cases.items()}


def by_definition(name, x, w):
    image, filters, strides, dilations, pads = GEOMETRY[name]
    window = sliding_window(x.shape[2:], filters[2:], strides, pads, dilations)
    return convolve_plainly(x, w, window, image[1] // filters[1], 1)


def tuned(name, x, w):
    image, filters, strides, dilations, pads = GEOMETRY[name]
    options = {"strides": strides, "dilations": dilations, "pads": pads, "group": image[1] // filters[1]}
    if name in CHANNELS_LAST:
        return jnp.moveaxis(conv_channels_last(jnp.moveaxis(x, 1, -1), w, **options), -1, 1)
    return ops.conv(x, w, **options)


@pytest.mark.sweep_except("pointwise", "most shifts", "whole strides", "depthwise on long", "most products")
@pytest.mark.parametrize(("forms", "name"), [(forms, name) for forms in CASES for name in CASES[forms]])
def test_each_formulation_matches_the_definition(forms, name, monkeypatch):
    used = set()

    def recorded(function, *args):
        used.add(function.__name__)
        return function(*args)

    for form in {form for forms in CASES for form in forms.split()}:
        module = next(module for module in (dense, depthwise, narrow, bands) if hasattr(module, form))
        monkeypatch.setattr(module, form, functools.partial(recorded, getattr(module, form)))
    jax.clear_caches()
    inputs = [normal(*shape) for shape in GEOMETRY[name][:2]]
    expected = derivatives(functools.partial(by_definition, name), *inputs)
    assert_close(derivatives(functools.partial(tuned, name), *inputs), expected, 1e-4, 1e-4)
    assert used == set(forms.split())


@pytest.mark.parametrize(("images", "convolutions"), [(145, 0), (146, 1)])
def test_too_many_patches_go_to_the_library(images, convolutions):
    x, w = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((images, 100, 6, 6), (20, 100, 3, 3)))
    assert jax.jit(ops.conv).lower(x, w).as_text().count("stablehlo.convolution") == convolutions


def test_bands_of_two_heights_make_the_whole_image(monkeypatch):
    x, w = normal(2, 4, 13, 5), normal(6, 2, 3, 2)
    window = sliding_window((13, 5), (3, 2), (2, 1), (1, 0, 1, 0))
    monkeypatch.setattr(bands, "_MOST_AT_ONCE", 3 * 2 * 12 * 4)  # three of the seven rows
    actual = derivatives(lambda x, w: bands.band_by_band(x, w, window, 2), x, w)
    assert_close(actual, derivatives(lambda x, w: convolve_plainly(x, w, window, 2, 1), x, w), 1e-4, 1e-4)


@pytest.mark.sweep_except(2)
@pytest.mark.parametrize(
    ("image", "filters", "options", "count"),
    [
        ((2, 64, 29, 40), (64, 64, 3, 3), {"pads": (1, 0, 1, 2)}, 6),
        ((2, 64, 29, 40), (64, 64, 3, 3), {"pads": (1, 1, 1, 2)}, 1),  # an image that grows
        ((6, 40, 70, 90), (16, 40, 5, 5), {"strides": (2, 3), "dilations": (2, 1), "pads": (0, 3, 4, 0)}, 5),
        ((2, 64, 29, 40), (65, 64, 3, 3), {}, 1),  # two tasks of filters
        ((2, 64, 29, 67), (64, 64, 3, 3), {}, 1),  # two tasks of columns
        ((1, 64, 20, 40), (64, 64, 3, 3), {}, 1),  # too little work
        ((6, 16, 60, 60), (16, 16, 7, 7), {}, 1),  # another library
    ],
)
def test_a_narrow_image_runs_as_strips_side_by_side(image, filters, options, count, monkeypatch):
    monkeypatch.setattr(strips, "_IS_NEEDED", True)
    x, w = normal(*image), normal(*filters) / 20
    window = sliding_window(image[2:], filters[2:], **options)
    assert strips.strip_count(len(x), filters[1], filters[0], window) == count
    ours, xla = functools.partial(ops.conv, **options), lambda x, w: convolve_plainly(x, w, window, 1, 1)
    actual, expected = jax.jit(lambda *both: [jax.jvp(f, both, both) for f in (ours, xla)])(x, w)
    assert_close(actual, expected, 1e-4, 1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("filters", "options"),
    [
        ((96, 64, 3, 3), {"pads": (1, 0, 1, 2)}),
        ((64, 40, 3, 3), {"pads": (4, 0, 0, 5), "dilations": (1, 2)}),  # pads that no pixel's window reaches
    ],
)
def test_a_narrow_images_gradient_runs_as_strips(filters, options, monkeypatch):
    used, side_by_side = [], strips.side_by_side
    monkeypatch.setattr(strips, "_IS_NEEDED", True)
    monkeypatch.setattr(
        strips, "side_by_side", lambda *args: used.append(args[2].output) or side_by_side(*args)
    )
    jax.clear_caches()
    x, w = normal(2, filters[1], 29, 40), normal(*filters) / 20
    window = sliding_window((29, 40), filters[2:], **options)
    expected = derivatives(lambda x: convolve_plainly(x, w, window, 1, 1), x)
    assert_close(derivatives(lambda x: ops.conv(x, w, **options), x), expected, 1e-4, 1e-4)
    assert (29, 40) in used


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["the most products", "a stem"])
def test_a_bad_value_reaches_what_it_does_in_the_definition(name):
    """Along a line, a row's end is next to the following row's start."""
    x, w = (normal(*shape) for shape in GEOMETRY[name][:2])
    bad_x, bad_w = x.copy(), w.copy()
    bad_x[0, 0, 1, -1], bad_x[1, 1, 3, 0], bad_w[1, 0, 1, 0] = np.inf, np.nan, np.inf

    @functools.partial(jax.jit, static_argnums=0)
    def with_filter_gradient(conv, x, w):
        y, vjp = jax.vjp(lambda w: conv(name, x, w), w)
        return [y, *vjp(normal(*y.shape))]

    for inputs in [(bad_x, w), (x, bad_w)]:
        assert_close(
            with_filter_gradient(tuned, *inputs), with_filter_gradient(by_definition, *inputs), 1e-4, 1e-4
        )


@pytest.mark.parametrize("formulation", [convolve, convolve_plainly])
@pytest.mark.parametrize("channel_axis", [1, 3])
def test_either_layout_matches_a_sum_in_numpy(formulation, channel_axis):
    x, w = normal(2, 4, 7, 8), normal(6, 2, 3, 2)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 2), (0, 1)])
    patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, :, :, ::2]
    sums = np.einsum("ngchwij,gmcij->ngmhw", patches.reshape(2, 2, 2, 4, 7, 3, 2), w.reshape(2, 3, 2, 3, 2))
    window = sliding_window((7, 8), (3, 2), (2, 1), (1, 0, 2, 1), (1, 2))
    y = formulation(np.moveaxis(x, 1, channel_axis), w, window, 2, channel_axis)
    assert_close(y, np.moveaxis(sums.reshape(2, 6, 4, 7), 1, channel_axis), 1e-5, 1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["few channels in 3-D", "dense", "depthwise", "narrow groups in 3-D"])
def test_a_convolution_gives_per_example_gradients_and_second_derivatives(kind):
    image, filters, *_ = GEOMETRY[kind]
    x, w, group = normal(3, *image), normal(*filters) / 4, image[1] // filters[1]

    def through(conv):
        gradient = jax.grad(lambda w, x: jax.numpy.sin(conv(x, w)).mean())
        penalty = jax.grad(lambda w: (jax.vmap(gradient, (None, 0))(w, x) ** 2).sum())
        shared = jax.grad(lambda w: (jax.vmap(conv, (0, None))(x, w) ** 2).mean())
        return jax.jit(lambda w: [penalty(w), shared(w)])(w)

    window = sliding_window(image[2:], filters[2:])
    xla = functools.partial(convolve_plainly, window=window, group=group, channel_axis=1)
    assert_close(through(functools.partial(ops.conv, group=group)), through(xla), 1e-4)


def with_gradients(function, *inputs):
    y, vjp = jax.vjp(function, *inputs)
    return [y, *vjp(lax.sin(y))]


def exported(function, spec, x, *weights):
    """The function and its gradients, serialised with the free axes of `spec`, and read back."""
    free = jax.ShapeDtypeStruct(jax.export.symbolic_shape(spec, like=x.shape), x.dtype)
    program = jax.export.export(jax.jit(functools.partial(with_gradients, function)))(free, *weights)
    return jax.export.deserialize(program.serialize()).call


@pytest.mark.sweep_except("pointwise", "a stem")
@pytest.mark.parametrize("name", GEOMETRY)
def test_every_formulation_exports_with_a_free_batch(name):
    x, w = (normal(*shape) for shape in GEOMETRY[name][:2])
    call, x = exported(functools.partial(tuned, name), "n, ...", x, w), normal(3, *x.shape[1:])
    if name in [next(iter(cases)) for cases in CASES.values()]:  # compiling all would take long
        assert_close(call(x, w), with_gradients(functools.partial(by_definition, name), x, w), 1e-3, 1e-3)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "options",
    [
        {"strides": [2, 3], "pads": [1, 0, 0, 2], "dilations": [1, 2]},
        {"strides": [2, 1], "auto_pad": "SAME_LOWER", "group": 4},
    ],
    ids=str,
)
def test_a_convolution_exports_with_free_image_sizes(options):
    conv, w = functools.partial(ops.conv, **options), normal(4, 4 // options.get("group", 1), 3, 3)
    call = exported(conv, "n, 4, h, w", normal(1, 4, 1, 1), w)
    for x in (normal(1, 4, 3, 5), normal(2, 4, 8, 6), normal(3, 4, 9, 13)):
        assert_close(call(x, w), jax.jit(functools.partial(with_gradients, conv))(x, w), 1e-3, 1e-3)


@pytest.mark.sweep
@pytest.mark.parametrize(("layer", "gates"), [(ops.rnn, 1), (ops.gru, 3), (ops.lstm, 4)])
def test_recurrent_layers_export_with_a_free_batch_and_length(layer, gates):
    def run(x, w, r):
        lengths = x.shape[0] - jax.numpy.arange(x.shape[1]) % 2
        return layer(x, w, r, None, lengths, direction="bidirectional")[0]

    weights = normal(2, gates * 3, 2), normal(2, gates * 3, 3)
    call, x = exported(run, "steps, n, 2", normal(1, 1, 2), *weights), normal(4, 3, 2)
    assert_close(call(x, *weights), jax.jit(functools.partial(with_gradients, run))(x, *weights), 1e-4, 1e-4)


def test_a_network_whose_channels_stay_last_exports_with_free_sizes():
    text = """g (float[N,3,H,W] x) => (float[N,6,1,1] y) {
        c = Conv <strides = [2, 2]> (x, w)
        p = Pad (c, pads)
        n = BatchNormalization (p, b, b, b, v)
        both = Concat <axis = 1> (n, p)
        y = GlobalAveragePool (both)
    }"""
    weights = {"w": normal(3, 3, 3, 3), "b": normal(3), "v": np.float32([1, 2, 3])}
    proto = parse(text, **weights, pads=np.array([0, 0, 1, 0, 0, 0, 0, 2]))
    call, x = exported(jaxonnx.load(proto), "n, 3, h + 2, w + 2", normal(1, 3, 3, 3)), normal(2, 3, 8, 11)
    assert_close(call(x)[0], run_onnxruntime(proto, {"x": x})[0], 1e-4, 1e-4)
