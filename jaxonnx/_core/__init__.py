"""What every layer stands on: host and device values, element types, checks and errors, and the registry.

Also the tools that steer JAX and XLA: hand-written derivatives, fusion borders, exact arithmetic, sharding.
"""

from jaxonnx._core.checks import (
    axes_of,
    axis_of,
    check_bounds,
    check_positions,
    flag,
    ints,
    one_element,
    one_of,
    require,
    require_broadcast,
    require_integers,
    require_rank,
    scalar,
    sizes_of,
    slice_layout,
)
from jaxonnx._core.dtypes import (
    bit_width,
    canonical,
    converted,
    element_type,
    in_float32,
    index_type,
    is_float,
    is_half,
    is_integer,
    widened,
    working_type,
)
from jaxonnx._core.errors import (
    OPERAND_ERRORS,
    Error,
    FileError,
    InvalidError,
    MissingFileError,
    ModelWarning,
    NotKnownError,
    OutOfRangeError,
    UnsupportedError,
    did_you_mean,
    listing,
    located,
    printable,
)
from jaxonnx._core.exact import divided, opaque, opaque_literal, rounded_to
from jaxonnx._core.fusion import computed_once, in_call, in_parts, recomputing, unfused, unfused_squeezed
from jaxonnx._core.growth import require_feasible
from jaxonnx._core.loops import bounded_loop, largest_of_batch, step_by_step
from jaxonnx._core.matching import Pattern, Searchable, matches
from jaxonnx._core.named_activations import ACTIVATIONS, Activation, named_activation
from jaxonnx._core.public import compiled, operator
from jaxonnx._core.recording import RECORDER
from jaxonnx._core.regex import compile_re2
from jaxonnx._core.registry import (
    REGISTRY,
    ChannelsLast,
    Operator,
    Preparation,
    declaration,
    plain,
    register,
    revision_of,
    with_arguments_of,
    with_attributes_of,
)
from jaxonnx._core.sharding import varying_like, with_automatic_axes
from jaxonnx._core.snapping import corrected, snapped
from jaxonnx._core.symbolic import (
    as_sizes,
    constraint_advice,
    holds_sizes,
    is_symbolic,
    same_size,
    surely,
    type_of,
)
from jaxonnx._core.text import ON_HOST, padded_rows, strings
from jaxonnx._core.values import (
    Array,
    ArrayLike,
    ElementType,
    Floats,
    HostMap,
    Ints,
    Known,
    Strings,
    Tensor,
    as_data,
    compact,
    describe,
    is_readable,
    is_text,
    known,
    namespace,
    narrowed,
    on_host,
    unwrap_known,
)
from jaxonnx._core.version import __version__
from jaxonnx._core.vjp import with_gradients, with_others_fixed, with_vjp
from jaxonnx._core.wide import in_64_bits, is_wide_type
