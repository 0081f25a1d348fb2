"""The device that JAX found, and the peers that can use it. One that is not installed is None."""

import importlib
import importlib.util
import os

import jax


def _optional(name):
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


class _Absent:
    """Stands for `torch.nn.functional`, whose functions the rows name even where nobody calls them."""

    def __getattr__(self, name):
        return lambda *_, **__: None


torch, onnxruntime = _optional("torch"), _optional("onnxruntime")
functional = torch.nn.functional if torch else _Absent()

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
ON_CPU, ON_GPU = (jax.default_backend() == name for name in ("cpu", "gpu"))
DEVICE = "cuda" if ON_GPU else "cpu"
PROVIDER = "CUDAExecutionProvider" if ON_GPU else "CPUExecutionProvider"
HAS_TORCH = bool(torch) and (ON_CPU or (ON_GPU and torch.cuda.is_available()))
HAS_ORT = bool(onnxruntime) and (ON_CPU or ON_GPU) and PROVIDER in onnxruntime.get_available_providers()

if torch:
    torch.set_num_threads(THREADS)
    torch.backends.cudnn.allow_tf32 = False
