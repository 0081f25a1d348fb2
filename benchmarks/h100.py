"""What XLA makes of a function for an H100, on a machine that needs no GPU.

It takes JAX's CUDA plugin and `ptxas`. Nothing runs, so it says nothing of time or of results.
"""

import functools
import re
from collections import Counter
from dataclasses import dataclass

import jax
from jax.experimental import topologies

# XLA's description of an H100 SXM, as a GpuTargetConfigProto in text.
TARGET = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  l2_cache_size: 52428800  device_memory_size: 84978434048  memory_bandwidth: 3352320000000
}
"""
# Instructions that only name, group or steer values, and launch nothing themselves.
_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier", "after-all"}
_FREE |= {"while", "conditional", "call"}
_COMPUTATION = re.compile(r"^(ENTRY )?%?(\S+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_OPCODE = re.compile(r" = .*? ([a-z][a-z-]*)\(")
_CALLED = re.compile(r"(?:body|condition|to_apply|_computation|_computations)=(\{[^}]*\}|[^\s,]+)")


@dataclass(frozen=True)
class Program:
    """`kernels` counts library calls and copies too, and those in a loop or a branch once."""

    kernels: int
    library_calls: int
    loops: int
    conditionals: int
    temporary_bytes: int
    text: str

    def __repr__(self) -> str:
        return (
            f"{self.kernels} kernels ({self.library_calls} library calls), {self.loops} loops, "
            f"{self.conditionals} conditionals, {self.temporary_bytes / 1e6:.1f} MB of temporaries"
        )


def count_instructions(text: str) -> Counter[str]:
    """The opcodes in compiled HLO, through loops, branches and calls, but not inside fusions."""
    computations = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in computations}
    counts, waiting = Counter(), [name for entry, name, _ in computations if entry]
    while waiting:
        for line in bodies[waiting.pop()].splitlines():
            if opcode := _OPCODE.search(line):
                counts[opcode[1]] += 1
                if opcode[1] in ("while", "conditional", "call"):
                    waiting += re.findall(r"[\w.-]+", " ".join(_CALLED.findall(line)))
    return counts


@functools.cache
def _sharding() -> jax.sharding.Sharding:
    topology = topologies.get_topology_desc(platform="cuda", target_config=TARGET, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


def compile_for_h100(function, *arguments, donate=(), triton=True) -> Program:
    """`arguments` are trees of arrays or `ShapeDtypeStruct`s, of which only shapes and types matter.

    Without `triton`, cuBLAS takes every matrix product.
    """
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_sharding()),
        jax.eval_shape(lambda *xs: xs, *arguments),
    )
    # Without `out_shardings`, a function that reads no argument would compile for the CPU.
    lowered = jax.jit(function, donate_argnums=donate, out_shardings=_sharding()).lower(*shapes)
    compiled = lowered.compile({} if triton else {"xla_gpu_enable_triton_gemm": False})
    text = compiled.as_text()
    counts = count_instructions(text)
    return Program(
        kernels=sum(n for opcode, n in counts.items() if opcode not in _FREE),
        library_calls=counts["custom-call"],
        loops=counts["while"],
        conditionals=counts["conditional"],
        temporary_bytes=compiled.memory_analysis().temp_size_in_bytes,
        text=text,
    )
