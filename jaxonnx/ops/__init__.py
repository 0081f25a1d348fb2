"""ONNX operators as jit-compiled, differentiable, vmappable JAX functions.

Inputs are positional. Attributes are keyword-only, with ONNX's defaults and its names in snake case.
Each file here holds one family of `ai.onnx`, with its old revisions.
"""

from typing import TYPE_CHECKING

from jaxonnx._core import did_you_mean as _did_you_mean
from jaxonnx.ops._activations import (
    celu,
    elu,
    geglu,
    gelu,
    hard_sigmoid,
    hard_swish,
    hardmax,
    leaky_relu,
    log_softmax,
    mish,
    prelu,
    relu,
    selu,
    shrink,
    sigmoid,
    softmax,
    softplus,
    softsign,
    swiglu,
    swish,
    thresholded_relu,
)
from jaxonnx.ops._arithmetic import (
    abs,
    add,
    ceil,
    clip,
    div,
    floor,
    max,
    mean,
    min,
    mod,
    mul,
    neg,
    pow,
    reciprocal,
    round,
    sign,
    sub,
    sum,
)
from jaxonnx.ops._attention import attention, attention_with_cache, attention_with_scores
from jaxonnx.ops._average_pooling import (
    average_pool,
    global_average_pool,
    global_lp_pool,
    global_max_pool,
    lp_pool,
)
from jaxonnx.ops._casting import bit_cast, cast, cast_like
from jaxonnx.ops._convolution import conv
from jaxonnx.ops._creating import constant_of_shape, eye_like, one_hot, range
from jaxonnx.ops._cumulative import cum_prod, cum_sum, log_cum_sum_exp
from jaxonnx.ops._deformable import deform_conv
from jaxonnx.ops._determinants import det
from jaxonnx.ops._elementary import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atanh,
    cos,
    cosh,
    erf,
    exp,
    expm1,
    log,
    log1p,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
)
from jaxonnx.ops._gathering import gather, gather_elements, gather_nd, slice
from jaxonnx.ops._grids import affine_grid, grid_sample
from jaxonnx.ops._integer_products import conv_integer, matmul_integer, qlinear_conv, qlinear_matmul
from jaxonnx.ops._linear_algebra import einsum, gemm, grouped_matmul, matmul
from jaxonnx.ops._logic import (
    and_,
    bit_shift,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    equal,
    greater,
    greater_or_equal,
    is_inf,
    is_nan,
    less,
    less_or_equal,
    not_,
    or_,
    where,
    xor,
)
from jaxonnx.ops._losses import (
    negative_log_likelihood_loss,
    softmax_cross_entropy_loss,
    softmax_cross_entropy_loss_with_log_prob,
)
from jaxonnx.ops._max_pooling import max_pool, max_pool_with_indices
from jaxonnx.ops._normalization import (
    batch_normalization,
    batch_normalization_with_statistics,
    group_normalization,
    instance_normalization,
    layer_normalization,
    layer_normalization_with_statistics,
    lp_normalization,
    lrn,
    mean_variance_normalization,
    rms_normalization,
)
from jaxonnx.ops._packing import pack, unpack
from jaxonnx.ops._padding import center_crop_pad, pad
from jaxonnx.ops._quantization import (
    dequantize_linear,
    dequantize_packed,
    dynamic_quantize_linear,
    quantize_linear,
)
from jaxonnx.ops._random import (
    bernoulli,
    dropout,
    dropout_with_mask,
    multinomial,
    random_normal,
    random_normal_like,
    random_uniform,
    random_uniform_like,
)
from jaxonnx.ops._ranking import arg_max, arg_min, top_k
from jaxonnx.ops._rearranging import depth_to_space, reverse_sequence, space_to_depth, split, tile, trilu
from jaxonnx.ops._recurrent import gru, lstm, rnn
from jaxonnx.ops._reductions import (
    reduce_l1,
    reduce_l2,
    reduce_log_sum,
    reduce_log_sum_exp,
    reduce_max,
    reduce_mean,
    reduce_min,
    reduce_prod,
    reduce_sum,
    reduce_sum_square,
)
from jaxonnx.ops._regions import max_roi_pool, roi_align
from jaxonnx.ops._resize import resize, upsample
from jaxonnx.ops._rotary import rotary_embedding
from jaxonnx.ops._scattering import scatter_elements, scatter_nd, tensor_scatter
from jaxonnx.ops._selecting import (
    compress,
    non_max_suppression,
    non_max_suppression_with_count,
    non_zero,
    non_zero_with_count,
    unique,
    unique_with_indices,
)
from jaxonnx.ops._shapes import (
    concat,
    expand,
    flatten,
    identity,
    reshape,
    shape,
    size,
    squeeze,
    transpose,
    unsqueeze,
)
from jaxonnx.ops._signal import blackman_window, dft, hamming_window, hann_window, mel_weight_matrix, stft
from jaxonnx.ops._state_space import causal_conv_with_state, linear_attention, linear_attention_with_states
from jaxonnx.ops._text import (
    image_decoder,
    regex_full_match,
    string_concat,
    string_normalizer,
    string_split,
    tf_idf_vectorizer,
)
from jaxonnx.ops._transposed_convolution import conv_transpose
from jaxonnx.ops._unpooling import col2im, max_unpool

__all__ = [
    "abs", "acos", "acosh", "add", "affine_grid", "and_", "arg_max", "arg_min", "asin", "asinh", "atan",
    "atanh", "attention", "attention_with_cache", "attention_with_scores", "average_pool",
    "batch_normalization", "batch_normalization_with_statistics", "bernoulli", "bit_cast", "bit_shift",
    "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "blackman_window", "cast", "cast_like",
    "causal_conv_with_state", "ceil", "celu", "center_crop_pad", "clip", "col2im", "compress", "concat",
    "constant_of_shape", "conv", "conv_integer", "conv_transpose", "cos", "cosh", "cum_prod", "cum_sum",
    "deform_conv", "depth_to_space", "dequantize_linear", "dequantize_packed", "det", "dft", "div", "dropout",
    "dropout_with_mask", "dynamic_quantize_linear", "einsum", "elu", "equal", "erf", "exp", "expand", "expm1",
    "eye_like", "flatten", "floor", "gather", "gather_elements", "gather_nd", "geglu", "gelu", "gemm",
    "global_average_pool", "global_lp_pool", "global_max_pool", "greater", "greater_or_equal", "grid_sample",
    "group_normalization", "grouped_matmul", "gru", "hamming_window", "hann_window", "hard_sigmoid",
    "hard_swish", "hardmax", "identity", "image_decoder", "instance_normalization", "is_inf", "is_nan",
    "layer_normalization", "layer_normalization_with_statistics", "leaky_relu", "less", "less_or_equal",
    "linear_attention", "linear_attention_with_states", "log", "log1p", "log_cum_sum_exp", "log_softmax",
    "lp_normalization", "lp_pool", "lrn", "lstm", "matmul", "matmul_integer", "max", "max_pool",
    "max_pool_with_indices", "max_roi_pool", "max_unpool", "mean", "mean_variance_normalization",
    "mel_weight_matrix", "min", "mish", "mod", "mul", "multinomial", "neg", "negative_log_likelihood_loss",
    "non_max_suppression", "non_max_suppression_with_count", "non_zero", "non_zero_with_count", "not_",
    "one_hot", "or_", "pack", "pad", "pow", "prelu",
    "qlinear_conv", "qlinear_matmul", "quantize_linear", "random_normal", "random_normal_like",
    "random_uniform", "random_uniform_like", "range", "reciprocal", "reduce_l1", "reduce_l2",
    "reduce_log_sum", "reduce_log_sum_exp", "reduce_max", "reduce_mean", "reduce_min", "reduce_prod",
    "reduce_sum", "reduce_sum_square", "regex_full_match", "relu", "reshape", "resize", "reverse_sequence",
    "rms_normalization", "rnn", "roi_align", "rotary_embedding", "round", "scatter_elements", "scatter_nd",
    "selu", "shape", "shrink", "sigmoid", "sign", "sin", "sinh", "size", "slice", "softmax",
    "softmax_cross_entropy_loss", "softmax_cross_entropy_loss_with_log_prob", "softplus", "softsign",
    "space_to_depth", "split", "sqrt", "squeeze", "stft", "string_concat", "string_normalizer",
    "string_split", "sub", "sum", "swiglu", "swish", "tan", "tanh", "tensor_scatter", "tf_idf_vectorizer",
    "thresholded_relu", "tile", "top_k", "transpose", "trilu", "unique", "unique_with_indices", "unpack",
    "unsqueeze", "upsample", "where", "xor",
]  # fmt: skip

if not TYPE_CHECKING:  # or a type checker would accept every name

    def __getattr__(name: str) -> None:
        raise AttributeError(f"jaxonnx.ops has no {name!r}{_did_you_mean(name, __all__)}")
