"""What the two steps of `make test-gpu` share: their options, and finding the accelerator."""

import json
import os
import subprocess
import sys

_PROBE = """
import json, jax, onnx
device = jax.devices()[0]
print(json.dumps([device.platform, f"{device.device_kind}, JAX {jax.__version__}, onnx {onnx.__version__}"]))
"""


def add_options(parser, minutes):
    parser.add_argument("--minutes", type=float, default=minutes, help="start nothing after so long")
    parser.add_argument("--rehearse", action="store_true", help="try it on the CPU, and record nothing")


def chosen_device(rehearse):
    """The platform and a description. Call it before JAX starts: it sets the environment for that."""
    # By default each process would take three quarters of the card's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if rehearse:
        os.environ["JAX_PLATFORMS"] = "cpu"
    # In a process of its own, since a TPU serves only one at a time.
    probe = subprocess.run([sys.executable, "-c", _PROBE], stdout=subprocess.PIPE, text=True)
    if probe.returncode:
        raise SystemExit("JAX or onnx did not start.")
    platform, description = json.loads(probe.stdout.splitlines()[-1])
    if platform == "cpu" and not rehearse:
        raise SystemExit(
            "JAX finds no accelerator. Install its plugin, such as jax[cuda13], or --rehearse on the CPU."
        )
    return platform, description
