import argparse
import importlib
from pathlib import Path

from benchmarks import processes, report
from benchmarks.recording import ROOT, write_results
from benchmarks.suites import SUITES, missing_packages

NAMES = [*SUITES, "cold_start"]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time jaxonnx against its peers.")
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(NAMES)}; by default all")
parser.add_argument("--seconds", type=float, default=0.45, help="how long to time each contender of a row")
parser.add_argument(
    "--against", type=Path, help="another checkout, which cold_start times too, cold and warm"
)
parser.add_argument("--models", nargs="+", metavar="NAME", help="for cold_start; by default all")
parser.add_argument("--runs", type=int, default=3, help="in how many fresh processes to run each contender")
parser.add_argument("--write", action="store_true", help="put the results in benchmarks/results")
args = parser.parse_args()
chosen = args.suites or NAMES
warm = [suite for suite in chosen if suite in SUITES]
if set(chosen) - set(NAMES) or (args.write and warm and set(warm) != SUITES.keys()):
    parser.error(f"the suites are {', '.join(NAMES)}, and --write needs the last, the rest, or all")
if args.write and (args.against or args.models):
    parser.error("--write records every model of this checkout, so it takes no --against or --models")
if args.against and not (args.against / "jaxonnx/__init__.py").exists():
    parser.error(f"{args.against} is no checkout of jaxonnx")
lacking = {suite: ", ".join(names) for suite in chosen if (names := missing_packages(suite))}
for suite, names in lacking.items():
    if args.write:
        parser.error(f"{suite} needs {names}, and --write leaves nothing out")
    print(f"Skipping {suite}, which needs {names}.")
if times_starts := "cold_start" in chosen and "cold_start" not in lacking:
    cold_start = importlib.import_module("benchmarks.cold_start")
    if set(args.models or ()) - cold_start.ZOO.keys():
        parser.error(f"the models are {', '.join(cold_start.ZOO)}")

print(report.hardware())
rows = []
for suite in (suite for suite in warm if suite not in lacking):
    rows += (timed := processes.measure_suite(suite, args.seconds, args.runs))
    print(f"\n{timed[0].group}", *report.table(timed), sep="\n", flush=True)
if rows:
    print("", *report.summary(rows), sep="\n")
if rows and args.write:
    write_results("cpu", report.tables(rows))
    report.chart(rows, ROOT / "docs/images/performance.png")

if times_starts:
    lines = [report.hardware()]
    for line in cold_start.tables(args.models or [*cold_start.ZOO], args.against, args.seconds, args.runs):
        lines.append(line)
        print(line, flush=True)
    if args.write:
        write_results("cold-start", "\n".join(lines))
