"""Timing the suites, and the tables and chart that show them."""

import platform
import statistics
from pathlib import Path

import jax

from benchmarks.harness import COPY, FLAX, OPERATOR, ORT, SCIPY, TORCH, US
from benchmarks.peers import HAS_ORT, HAS_TORCH, ON_CPU, THREADS, onnxruntime, torch

COMPARISONS = [
    ("Linear sampling", TORCH),
    ("Linear sampling", SCIPY),
    ("Cubic and nearest sampling in 2-D", TORCH),
    ("Small images, 20 batches in one compiled loop", TORCH),
    ("spatial.sample and warp", OPERATOR),
    ("Resize", TORCH),
    ("Max pooling, forward", ORT),
    ("Max pooling with its gradient", TORCH),
    ("Depthwise and few-channel convolutions", TORCH),
    ("Pad, CumSum, large windows, TopK and LSTM", TORCH),
    ("Pad, CumSum, large windows, TopK and LSTM", ORT),
    ("Training step of a spatial transformer", TORCH),
    ("Inference", ORT),
    ("Inference on small inputs", ORT),
    ("Inference of float16 and quantised files", ORT),
    ("Training step", TORCH),
    ("Training step", FLAX),
    ("NonMaxSuppression", ORT),
    ("Decoding", ORT),
]
PEERS = (TORCH, ORT, FLAX, SCIPY, OPERATOR)


def _ms(seconds):
    return f"{float(f'{seconds * 1e3:.3g}'):g}"


def _with_spread(ratios):
    """The median of the runs' ratios, and their range."""
    spread = f", {min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else ""
    return f"{statistics.median(ratios):.2f}{spread}"


def table(rows):
    """The lines for the rows of one group, with the columns that they fill."""

    def cells(row):
        ours, others = row.seconds[US], (p for p in PEERS if p in row.seconds)
        return {
            "Work": row.label,
            f"{US} ms": _ms(ours),
            **{f"{p} ms (ratio)": f"{_ms(row.seconds[p])} ({_with_spread(row.ratios(p))})" for p in others},
            **({"Copy ms": _ms(row.seconds[COPY])} if COPY in row.seconds else {}),
            **({"Peak MB": f"{row.peak_bytes / 1e6:.1f}"} if row.peak_bytes else {}),
            "Page faults": " / ".join(f"{max(row.faults[n]):.0f}" for n in (US, TORCH) if n in row.faults),
            "Compile s": f"{row.compile_seconds:.1f}",
        }

    filled = [*map(cells, rows)]
    order = ["Work", f"{US} ms", *(f"{p} ms (ratio)" for p in PEERS), "Copy ms", "Peak MB", "Page faults"]
    order.append("Compile s")
    heads = [head for head in order if any(head in row for row in filled)]
    head, *body = (
        f"| {' | '.join(row.get(h, '') for h in heads)} |" for row in (dict(zip(heads, heads)), *filled)
    )
    return [head, "|---" + "|--:" * (len(heads) - 1) + "|", *body]


def _groups(rows):
    """Each comparison, with the ratios of each of its rows."""
    for group, peer in COMPARISONS:
        if ratios := [row.ratios(peer) for row in rows if row.group == group and peer in row.runs]:
            yield group, peer, ratios


def summary(rows):
    lines = ["| Work | Peer | Geometric mean | Worst row |", "|---|---|--:|--:|"]
    for group, peer, ratios in _groups(rows):
        means = [*map(statistics.geometric_mean, zip(*ratios))]
        lines.append(
            f"| {group} | {peer} | {_with_spread(means)} | {max(map(statistics.median, ratios)):.2f} |"
        )
    return lines


def hardware():
    info = Path("/proc/cpuinfo")
    names = [x for x in info.read_text().splitlines() if x.startswith("model name")] if info.exists() else []
    processor = names[0].partition(": ")[2] if names else platform.processor()
    if torch:
        processor += f" ({torch.backends.cpu.get_cpu_capability()})"  # a virtual machine hides the generation
    device = f"{THREADS} cores of {processor}" if ON_CPU else jax.devices()[0].device_kind
    peers = [(TORCH, HAS_TORCH and torch), (ORT, HAS_ORT and onnxruntime)]
    versions = (f"{name} {module.__version__}" for name, module in [("JAX", jax), *peers] if module)
    return f"{device}; {', '.join(versions)}."


def tables(rows):
    lines = [hardware(), "", *summary(rows)]
    for group in dict.fromkeys(row.group for row in rows):
        lines += ["", f"### {group}", "", *table([row for row in rows if row.group == group])]
    return "\n".join(lines)


def chart(rows, path):
    from matplotlib.figure import Figure  # only --write needs it

    groups = [(group, peer, [*map(statistics.median, ratios)]) for group, peer, ratios in _groups(rows)]
    figure = Figure(figsize=(9, 0.45 * len(groups) + 1), layout="constrained")
    axes = figure.subplots()
    for height, (_, _, ratios) in enumerate(groups):
        axes.plot(
            ratios, [height] * len(ratios), "o", color="tab:blue", alpha=0.3, label="one row" * (height == 0)
        )
        mean = statistics.geometric_mean(ratios)
        axes.plot(mean, height, "D", color="tab:orange", label="geometric mean" * (height == 0))
    axes.axvline(1, color="gray")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(groups)), [f"{group} / {peer}" for group, peer, *_ in groups])
    axes.invert_yaxis()
    axes.set_xlabel("our time over the peer's (left is faster)")
    axes.legend(loc="lower left")
    figure.savefig(path, dpi=90)
