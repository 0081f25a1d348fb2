import argparse
import re
from pathlib import Path

import jax

from benchmarks import models, operators, report
from benchmarks.harness import measure

SUITES = {
    function.__name__: function
    for function in (
        *(operators.linear, operators.interpolation, operators.pooling, operators.convolution),
        *(models.transformer, models.inference, models.training),
    )
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time jaxonnx against its peers.")
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; by default all")
parser.add_argument("--seconds", type=float, default=0.6, help="how long to time each contender of a row")
parser.add_argument("--write", action="store_true", help="put the results in docs/performance.md")
args = parser.parse_args()
if set(args.suites) - SUITES.keys() or (args.write and args.suites):
    parser.error(f"the suites are {', '.join(SUITES)}, and --write needs them all")

rows = []
print(report.hardware())
with jax.default_matmul_precision("highest"):
    for suite in args.suites or SUITES:
        for row in SUITES[suite]():
            if not rows or rows[-1].group != row.group:
                print(f"\n{row.group}", *report.HEADER, sep="\n")
            rows.append(measure(row, args.seconds))
            print(report.line(row), flush=True)
print("", *report.summary(rows), sep="\n")

if args.write:
    page = Path(__file__).parents[1] / "docs/performance.md"
    marked = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)
    page.write_text(marked.sub(lambda _: report.tables(rows) + "\n", page.read_text()))
    report.chart(rows, page.parent / "images/performance.png")
