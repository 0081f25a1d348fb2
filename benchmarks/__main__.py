import argparse
import re
from pathlib import Path

import jax

from benchmarks import cold_start, dynamic, models, operators, report
from benchmarks.harness import measure
from tests.models.zoo import ZOO

SUITES = {
    function.__name__: function
    for function in (
        *(operators.linear, operators.interpolation, operators.pooling, operators.convolution),
        *(models.transformer, models.inference, models.training),
        *(dynamic.suppression, dynamic.decoding),
    )
}
NAMES = [*SUITES, "cold_start"]
PAGE = Path(__file__).parents[1] / "docs/performance.md"


def write(section, text):
    marked = re.compile(rf"(?<=<!-- {section} -->\n).*(?=<!-- end of {section} -->)", re.DOTALL)
    PAGE.write_text(marked.sub(lambda _: text + "\n", PAGE.read_text()))


parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time jaxonnx against its peers.")
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(NAMES)}; by default all")
parser.add_argument("--seconds", type=float, default=0.6, help="how long to time each contender of a row")
parser.add_argument(
    "--against", type=Path, help="another checkout, which cold_start times too, cold and warm"
)
parser.add_argument("--models", nargs="+", choices=ZOO, default=[*ZOO], metavar="NAME", help="for cold_start")
parser.add_argument("--runs", type=int, default=1, help="for cold_start: take the quickest of so many starts")
parser.add_argument("--write", action="store_true", help="put the results in docs/performance.md")
args = parser.parse_args()
chosen = args.suites or NAMES
warm = [suite for suite in chosen if suite in SUITES]
if set(chosen) - set(NAMES) or (args.write and warm and set(warm) != SUITES.keys()):
    parser.error(f"the suites are {', '.join(NAMES)}, and --write needs the last, the rest, or all")
if args.against and not (args.against / "jaxonnx/__init__.py").exists():
    parser.error(f"{args.against} is no checkout of jaxonnx")

rows = []
print(report.hardware())
with jax.default_matmul_precision("highest"):
    for suite in warm:
        for row in SUITES[suite]():
            if not rows or rows[-1].group != row.group:
                print(f"\n{row.group}", *report.HEADER, sep="\n")
            rows.append(measure(row, args.seconds))
            print(report.line(row), flush=True)
if rows:
    print("", *report.summary(rows), sep="\n")
if rows and args.write:
    write("results", report.tables(rows))
    report.chart(rows, PAGE.parent / "images/performance.png")

if "cold_start" in chosen:
    lines = [report.hardware()]
    for line in cold_start.tables(args.models, args.against, args.seconds, args.runs):
        lines.append(line)
        print(line, flush=True)
    if args.write:
        write("cold start", "\n".join(lines))
