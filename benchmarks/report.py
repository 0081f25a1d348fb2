"""The table and chart of docs/performance.md."""

import platform
import statistics
from pathlib import Path

import jax
import onnxruntime
import torch
from matplotlib.figure import Figure

from benchmarks.harness import COPY, ON_GPU, ORT, SCIPY, THREADS, TORCH, US

# group, peer, the most for the geometric mean, the most for any row
TARGETS = [
    ("Linear sampling", TORCH, 0.8, 2),
    ("Linear sampling", SCIPY, 0.5, None),
    ("Cubic and nearest sampling, and Resize", TORCH, 1.0, None),
    ("Max pooling, forward", ORT, 1.5, None),
    ("Max pooling with its gradient", TORCH, 0.5, None),
    ("Depthwise and few-channel convolutions", TORCH, None, None),
    ("Training step of a spatial transformer", TORCH, 1.0, None),
    ("Inference", ORT, 1.5, 2.5),
    ("Training step", TORCH, 1.25, None),
]
PEERS = (TORCH, ORT, SCIPY)
HEADER = [
    f"| Work | {US} ms |{''.join(f' {p} ms (ratio) |' for p in PEERS)} Copy ms | Peak MB | Compile s |",
    "|---" + "|--:" * 7 + "|",
]


def _ms(seconds):
    return f"{float(f'{seconds * 1e3:.3g}'):g}"


def line(row):
    ours = row.seconds[US]
    peers = [
        f"{_ms(row.seconds[p])} ({ours / row.seconds[p]:.2f})" if p in row.seconds else "" for p in PEERS
    ]
    floor = _ms(row.seconds[COPY]) if COPY in row.seconds else ""
    cells = [row.label, _ms(ours), *peers, floor, f"{row.peak_bytes / 1e6:.1f}", f"{row.compile_seconds:.1f}"]
    return f"| {' | '.join(cells)} |"


def _groups(rows):
    for group, peer, mean_limit, row_limit in TARGETS:
        if ratios := [
            r.seconds[US] / r.seconds[peer] for r in rows if r.group == group and peer in r.seconds
        ]:
            yield group, peer, ratios, mean_limit, row_limit


def summary(rows):
    lines = [
        "| Work | Peer | Geometric mean | Worst row | Target on CPU | Met |",
        "|---|---|--:|--:|---|---|",
    ]
    for group, peer, ratios, mean_limit, row_limit in _groups(rows):
        mean = statistics.geometric_mean(ratios)
        target = f"{mean_limit or ''}" + (f", no row over {row_limit}" if row_limit else "")
        met = mean_limit and (
            "yes" if mean <= mean_limit and max(ratios) <= (row_limit or max(ratios)) else "no"
        )
        lines.append(f"| {group} | {peer} | {mean:.2f} | {max(ratios):.2f} | {target} | {met or ''} |")
    return lines


def hardware():
    info = Path("/proc/cpuinfo")
    names = [x for x in info.read_text().splitlines() if x.startswith("model name")] if info.exists() else []
    processor = names[0].partition(": ")[2] if names else platform.processor()
    vectors = torch.backends.cpu.get_cpu_capability()  # a virtual machine's name hides the generation
    device = jax.devices()[0].device_kind if ON_GPU else f"{THREADS} cores of {processor} ({vectors})"
    peers = f"PyTorch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}"
    return f"{device}; JAX {jax.__version__}, {peers}."


def tables(rows):
    lines = [hardware(), "", *summary(rows)]
    for group in dict.fromkeys(row.group for row in rows):
        lines += ["", f"### {group}", "", *HEADER, *(line(row) for row in rows if row.group == group)]
    return "\n".join(lines)


def chart(rows, path):
    groups = list(_groups(rows))
    figure = Figure(figsize=(9, 0.45 * len(groups) + 1), layout="constrained")
    axes = figure.subplots()
    for height, (_, _, ratios, _, _) in enumerate(groups):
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
