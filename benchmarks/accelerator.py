"""Time the benchmarks on the accelerator that JAX finds: `python -m benchmarks.accelerator`.

It installs and downloads nothing, and leaves out the peers and models that are not there.
"""

import argparse
import os
import time
import traceback

from benchmarks.device import add_options, chosen_device
from benchmarks.recording import publish
from benchmarks.suites import SUITES, missing_packages, rows_of

# Sampling and its training step first. The dynamic suites set our device against ONNX Runtime on the CPU.
ORDER = [
    *dict.fromkeys(["linear", "transformer", *(s for s, module in SUITES.items() if module != "dynamic")])
]
_EXPORTED = ("resnet-50", "mobilenet-v2", "dinov2-small", "rt-detr")


def _obstacle(suite):
    if missing := missing_packages(suite):
        return f"needs {', '.join(missing)}"
    if SUITES[suite] == "models":
        from tests.models.zoo import CACHE

        if not all((CACHE / f"{name}.onnx").exists() for name in _EXPORTED):
            return "needs the models that `make bench` fetches"
    return None


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.accelerator", description=__doc__.split(":")[0]
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"by default {', '.join(ORDER)}")
    parser.add_argument("--seconds", type=float, default=0.1, help="how long to time each contender of a row")
    add_options(parser, minutes=4)
    args = parser.parse_args()
    if set(args.suites) - SUITES.keys():
        parser.error(f"the suites are {', '.join(SUITES)}")
    deadline = time.monotonic() + 60 * args.minutes
    chosen_device(args.rehearse)
    os.environ["HF_HUB_OFFLINE"] = "1"
    import jax  # only now, since it reads the environment once

    from benchmarks import harness, report

    jax.config.update("jax_default_matmul_precision", "highest")  # not TF32, like the peers
    rows, notes, failed = [], [], False
    for suite in args.suites or ORDER:
        if obstacle := "was not reached in time" if time.monotonic() > deadline else _obstacle(suite):
            notes.append(f"- `{suite}` {obstacle}.")
            continue
        try:
            for row in rows_of(suite):
                print(f"{row.group}: {row.label}", flush=True)
                rows.append(harness.measure(row, args.seconds))
                if time.monotonic() > deadline:
                    notes.append(f"- `{suite}` ran out of time after {row.label}.")
                    break
        except (Exception, SystemExit):  # a borrowed card should still give the other suites' figures
            traceback.print_exc()
            notes.append(f"- `{suite}` failed.")
            failed = True
    print(text := "\n".join([report.tables(rows), *[""] * bool(notes), *notes]))
    publish("accelerator-timings", text, args.rehearse)
    raise SystemExit(int(failed or not rows))


if __name__ == "__main__":
    main()
