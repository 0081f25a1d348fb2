"""Data-parallel training of the spatial transformer across two processes on this machine.

On a cluster, start one process on each host instead of calling `launch`, and call
`jax.distributed.initialize()` with the first host's address, or with no arguments under Slurm, Open MPI
or on Cloud TPU. Drop the CPU settings, and let each process read its own share of the data.
The training code stays as it is.
"""

import argparse
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec
from sklearn.datasets import load_digits

import jaxonnx

PROCESSES, LOCAL_BATCH = 2, 32


def train(address: str, process: int, steps: int) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(address, PROCESSES, process, coordinator_bind_address=address)

    mesh = jax.make_mesh((jax.device_count(),), ("batch",))
    everywhere, by_batch = (NamedSharding(mesh, spec) for spec in (PartitionSpec(), PartitionSpec("batch")))
    digits = load_digits()  # 8x8, enlarged here to the model's 42x42
    images = np.pad(np.kron(digits.images / 16, np.ones((4, 4))), [(0, 0), (5, 5), (5, 5)])[:, None]
    share = (
        images[process::PROCESSES].astype(np.float32),
        np.eye(10, dtype=np.float32)[digits.target[process::PROCESSES]],
    )

    model = jaxonnx.load(Path(__file__).with_name("spatial_transformer.onnx"))
    optimiser = optax.adam(1e-3)
    params, state = jax.device_put(jax.device_get((model.params, optimiser.init(model.params))), everywhere)

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, x, y):
        # The mean over the whole batch makes the compiler add the one all-reduce.
        loss, gradients = jax.value_and_grad(lambda p: -(model.apply(p, x) * y).sum(1).mean())(params)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(params, updates), state, loss

    losses, rng = [], np.random.default_rng(process)
    for _ in range(steps):
        chosen = rng.integers(len(share[0]), size=LOCAL_BATCH)
        batch = [jax.make_array_from_process_local_data(by_batch, array[chosen]) for array in share]
        params, state, loss = step(params, state, *batch)
        losses.append(float(loss))
    checksum = sum(np.abs(p).sum() for p in jax.device_get(params).values())
    print(f"process {process}: loss {losses[0]:.3f} -> {losses[-1]:.3f} weights {checksum:.4f}\n", end="")


def launch(steps: int) -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, "--steps", str(steps), "--address", address, "--process"]
    workers = [subprocess.Popen([*command, str(process)]) for process in range(PROCESSES)]
    return max(abs(worker.wait()) for worker in workers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--address", help="the coordinator's host:port; without it, start the processes")
    parser.add_argument("--process", type=int, default=0)
    args = parser.parse_args()
    sys.exit(train(args.address, args.process, args.steps) if args.address else launch(args.steps))
