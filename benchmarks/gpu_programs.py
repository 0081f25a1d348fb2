"""The kernels, loops and temporaries of our programs for an H100: `make gpu-programs`. Nothing runs."""

import argparse
import functools
import importlib.util
import os
import re
from collections import Counter

os.environ["JAX_PLATFORMS"] = "cpu"  # before JAX starts: the plugin only compiles, and looks for no card

import jax
import jax.numpy as jnp

import jaxonnx
from benchmarks.fresh import training_step
from benchmarks.h100 import compile_for_h100
from benchmarks.harness import US, Compiled
from benchmarks.recording import read_results, write_results
from benchmarks.suites import SUITES, missing_packages, rows_of
from tests.ops.cases import all_cases

HEADER = [
    "| Program | Kernels | Library calls among them | Loops | Conditionals | Temporary MB |",
    "|---" + "|--:" * 5 + "|",
]
MODELS = ("resnet-50", "mobilenet-v2", "minilm", "dinov2-small", "rt-detr")


# Each part yields the label of a program, and a function that compiles it.


def rows():
    """Those of single operators, but for the suite that repeats some of them in a loop."""
    for suite in (name for name, module in SUITES.items() if module == "operators" and name != "looped"):
        for row in rows_of(suite):
            if isinstance(ours := row.contenders[US], Compiled):
                label = f"{suite}: {row.label}" + row.group.removeprefix("Max pooling") * (suite == "pooling")
                yield label, functools.partial(compile_for_h100, ours.source, *ours.inputs)


def _with_gradients(case, *inputs):
    """The results serve as their own cotangents, so that XLA can fold none away."""

    def of_floats(*floats):
        given = dict(zip(case.traced, inputs)) | dict(zip(case.floats, floats))
        results = jax.tree.leaves(case.of(case.traced)[0](*given.values()))
        return [y for y in results if jnp.issubdtype(y.dtype, jnp.floating)], results

    floats = (x for position, x in zip(case.traced, inputs) if position in case.floats)
    ys, pull_back, results = jax.vjp(of_floats, *floats, has_aux=True)
    return results, pull_back(ys)


def operators():
    """One program for each case of the tests: its results, and the gradients that it has."""
    seen = Counter()
    for case in all_cases():
        function, inputs = case.of(case.traced)
        if case.operator.differentiable:
            function = functools.partial(_with_gradients, case)
        seen[str(case)] += 1
        label = str(case) + f" ({seen[str(case)]})" * (seen[str(case)] > 1)
        yield label, functools.partial(compile_for_h100, function, *inputs)


def _compile_training_step(name, **options):
    from benchmarks.models import INPUTS, path_of

    model = jaxonnx.load(path_of(name))
    return compile_for_h100(
        training_step(model), model.params, list(INPUTS[name].values()), donate=0, **options
    )


def models():
    if missing := missing_packages("training"):
        print(f"Skipping the models, which need {', '.join(missing)}.")
        return
    for name in MODELS:
        yield name, functools.partial(_compile_training_step, name)


PARTS = {part.__name__: part for part in (rows, operators, models)}


def _cells(compile_it):
    """A program's cells, and whether it is plain: no loop, no branch, and no need of a device."""
    try:
        program, note = compile_it(), ""
    except jax.errors.JaxRuntimeError as error:
        if "Couldn't find output tile sizes" not in str(error):
            raise
        # The tiles that XLA takes when it cannot time any do not fit one of the matrix products.
        program, note = compile_it(triton=False), " (needs a device; this is with cuBLAS)"
    counts = (f"{program.kernels}{note}", program.library_calls, program.loops, program.conditionals)
    return [*map(str, counts), f"{program.temporary_bytes / 1e6:.1f}"], not (note or any(counts[2:]))


def show(part, only, write):
    name = f"h100-{part}"
    kept = read_results(name).splitlines()[len(HEADER) :] if write and only else []
    table = {line.split(" | ")[0].removeprefix("| "): line for line in kept}
    print(f"\n{part}", *HEADER, sep="\n")
    for label, compile_it in PARTS[part]():
        if re.search(only, label):
            cells, is_plain = _cells(compile_it)
            table[label] = f"| {' | '.join([label, *cells])} |"
            print(table[label], flush=True)
            if part == "operators" and is_plain:  # there are hundreds
                del table[label]
    if write and table:
        write_results(name, "\n".join([*HEADER, *table.values()]))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_programs", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--only", default="", metavar="REGEX", help="the programs whose labels match")
    parser.add_argument("--write", action="store_true", help="refresh these programs in benchmarks/results")
    args = parser.parse_args()
    if set(args.parts) - PARTS.keys():
        parser.error(f"the parts are {', '.join(PARTS)}")
    if not any(importlib.util.find_spec(f"jax_cuda{release}_plugin") for release in (12, 13)):
        wanted = " ".join(f"jax-cuda13-{name}=={jax.lib.__version__}" for name in ("pjrt", "plugin"))
        raise SystemExit(f"JAX's CUDA plugin is missing: pip install --no-deps {wanted}")
    for part in args.parts or PARTS:
        show(part, args.only, args.write)


if __name__ == "__main__":
    main()
