"""Mathematics that several operators share, and formulations tuned for speed.

A kernel takes checked arrays and plain settings. It knows no operator's name, attributes or opsets.
A *tap* is one pixel that a window or a sampled point reads, with its weight.
"""

from jaxonnx._kernels.attention import (
    appended,
    attention_scores,
    capped,
    in_window,
    masked,
    merge_heads,
    mix,
    modified_attention,
    probabilities,
    softmax_type,
    split_heads,
    with_past,
)
from jaxonnx._kernels.axis_maps import AxisMap, apply_maps, pad_by_reading, read_beyond
from jaxonnx._kernels.cumulative import running_sums
from jaxonnx._kernels.gguf import decode_blocks
from jaxonnx._kernels.layouts import (
    BY_SCALES,
    CONCATENATION,
    ELEMENTWISE,
    GLOBAL_MEAN,
    ON_AXES,
    PADDING,
    PER_CHANNEL,
    POOLING,
    to_channels_first,
    to_channels_last,
)
from jaxonnx._kernels.means import integer_mean, mean_over
from jaxonnx._kernels.moving_crops import Filter, crop_positions, interpolated, pixels_at
from jaxonnx._kernels.narrow_floats import to_narrow_float
from jaxonnx._kernels.normalization import centred_moments, softmax_or_nan, softmax_without_nan, standardized
from jaxonnx._kernels.products import times_transposed
from jaxonnx._kernels.quantization import (
    bit_fields,
    centred,
    float_product,
    in_steps_of,
    merge_last_axes,
    per_row_or_column,
    product_scale,
    quantized_type,
    real_type,
    requantized,
    saturated,
    single,
    spread,
    straight_through,
)
from jaxonnx._kernels.ranking import leading_places
from jaxonnx._kernels.recurrence import (
    Direction,
    RecurrenceOptions,
    State,
    check_sequence_lengths,
    run_lstm,
    run_recurrence,
)
from jaxonnx._kernels.suppression import select_boxes, select_boxes_padded
from jaxonnx._kernels.widening import WIDENED_WEIGHTS
from jaxonnx._kernels.windows import (
    MOST_UNROLLED_TAPS,
    AutoPad,
    Window,
    pad_pairs,
    per_axis,
    sliding_window,
    split_padding,
)
