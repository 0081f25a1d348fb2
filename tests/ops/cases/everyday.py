import jax
import numpy as np

from jaxonnx import ops
from tests.ops.cases import Case
from tests.support import normal

X, Y, IMAGE = normal(2, 3), normal(3, seed=1), normal(2, 4, 2, 2)
POSITIVE, SMALL = np.abs(X) + np.float32(1.1), np.tanh(X) * np.float32(0.9)
SCALE, BIAS = normal(4), normal(4, seed=1)
BATCH = (IMAGE, SCALE, BIAS, normal(4, seed=2), SCALE**2 + np.float32(0.5))
BITS, TRUTHS = np.array([5, -3, 12], np.int32), np.array([True, False, True])
REPEATED, LABELS = np.array([[0, -3, 0, 2], [1, 1, 2, 1]]), np.array([2, 0])
KEY = {"key": jax.random.key(1)}


def each(names, *inputs, **attributes):
    return [Case(getattr(ops, name), inputs, attributes) for name in names.split()]


CASES = [
    *each("neg abs sign reciprocal floor ceil round erf exp expm1 is_nan is_inf", X),
    *each("sin cos atan sinh cosh tanh asinh", X),
    *each("tan asin acos atanh", SMALL),
    *each("sqrt log log1p acosh reduce_log_sum", POSITIVE),
    *each("pow mod", POSITIVE, Y),
    *each("min max sum mean prelu matmul equal less less_or_equal greater greater_or_equal", X, Y),
    *each("clip", X, np.array(-0.3, np.float32), np.array(0.4, np.float32)),
    *each("where", TRUTHS, X, Y),
    *each("not_", TRUTHS),
    *each("and_ or_ xor", TRUTHS, ~TRUTHS[:1]),
    *each("bitwise_not", BITS),
    *each("bitwise_and bitwise_or bitwise_xor", BITS, BITS[::-1]),
    *each("bit_shift", BITS, BITS, direction="RIGHT"),
    *each("relu leaky_relu thresholded_relu shrink elu selu celu sigmoid hard_sigmoid hard_swish", X),
    *each("softplus softsign mish swish gelu softmax log_softmax hardmax", X),
    *each("swiglu", X, SMALL),
    *each("geglu", X, SMALL, approximate="tanh"),
    *each("gemm", X, normal(2, 4), SCALE, alpha=0.5, beta=2.0, trans_a=1),
    *each("einsum", X, Y, equation="...j, j"),
    *each("det", normal(2, 4, 4)),
    *each("grouped_matmul", X, normal(3, 3, 4), np.array([[2, 0], [2, 2]]), normal(3, 4)),
    *each("reduce_sum reduce_mean reduce_prod reduce_max reduce_min reduce_sum_square", X, [-1]),
    *each("reduce_l1 reduce_l2 reduce_log_sum_exp", X, [0], keepdims=0),
    *each("arg_max arg_min", X, select_last_index=1),
    *each("cum_sum cum_prod", X, 1, exclusive=1, reverse=1),
    *each("log_cum_sum_exp", X, axis=1),
    *each("top_k", X, 2, largest=0),
    *each("constant_of_shape", [2, 3]),
    *each("range", 1, 8, 3),
    *each("eye_like", X, k=1),
    *each("one_hot", LABELS, 3, normal(2)),
    *each("split", X, [1, 2], axis=1),
    *each("tile", X, [2, 1]),
    *each("depth_to_space space_to_depth", IMAGE, blocksize=2),
    *each("trilu", X, np.array(1)),
    *each("reverse_sequence", X, np.array([2, 1, 2])),
    *each("pad", X, [1, -1, 0, 2], np.array(0.5, np.float32)),
    Case(ops.pad, (X, [1, 2, 0, -1]), {"mode": "reflect"}, label="reflect"),
    *each("center_crop_pad", X, [3, 2]),
    *each("batch_normalization", *BATCH),
    *each("batch_normalization_with_statistics", *BATCH, training_mode=1),
    *each("instance_normalization", IMAGE, SCALE, BIAS),
    *each("group_normalization", IMAGE, SCALE, BIAS, num_groups=2),
    *each("layer_normalization", X, Y, Y),
    *each("layer_normalization_with_statistics", X, Y, stash_type=11),
    *each("rms_normalization", X, Y),
    *each("mean_variance_normalization lp_normalization", IMAGE),
    *each("lrn", IMAGE, size=2, alpha=0.5),
    *each("gather_elements", X, REPEATED, axis=1),
    *(
        Case(ops.scatter_elements, (X, REPEATED, normal(2, 4)), {"axis": 1, "reduction": how}, label=how)
        for how in ("add", "mul", "max", "mean")
    ),
    *each("scatter_nd", X, np.array([[-1]]), normal(1, 3)),
    *(
        Case(ops.scatter_nd, (X, np.array([[1], [0], [-1]]), normal(3, 3)), {"reduction": how}, label=how)
        for how in ("mul", "min")
    ),
    *each("tensor_scatter", normal(2, 3, 2), normal(2, 2, 2), LABELS, mode="circular"),
    *each("negative_log_likelihood_loss softmax_cross_entropy_loss", X, LABELS, POSITIVE[0]),
    *each("softmax_cross_entropy_loss_with_log_prob", X, LABELS, ignore_index=0),
    *each("random_normal random_uniform", shape=[2, 3], **KEY),
    *each("random_normal_like random_uniform_like bernoulli multinomial", np.abs(SMALL), **KEY),
    *each("dropout dropout_with_mask", X, np.array(0.3, np.float32), np.array(True), **KEY),
]
