"""Runs the benchmarks: on the GPU if there is one, and at small sizes on the CPU if not."""

import argparse
import contextlib
import importlib
import pkgutil
import platform
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

import torch

import benchmarks
import thinops
from benchmarks.harness import Bench
from benchmarks.report import OURS, save_csv, save_plots
from thinops._extension import C

SUPPORT = {"harness", "report", "timing"}


def families() -> list[str]:
    names = (module.name for module in pkgutil.iter_modules(benchmarks.__path__))
    return [name for name in names if name not in SUPPORT and not name.startswith("_")]


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("families", nargs="*", metavar="family", help=f"of {', '.join(families())} (default: all)")
    add("--only", default="", metavar="REGEX", help="the cases whose 'family section case' matches")
    add("--passes", default="", metavar="REGEX", help="the passes that match, as 'forward$'")
    add("--peers", default="", metavar="REGEX", help="the peers that match, or 'none'")
    add("--budget", type=float, default=50, metavar="MS", help="time per measurement (default: 50)")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--shared-memory", type=int, choices=[99, 163], help="the portable kernels, in so many KB")
    add("--save", type=Path, metavar="FOLDER", help="write FAMILY.csv there")
    add("--plots", action="store_true", help="with --save, draw charts too (needs matplotlib)")
    options = parser.parse_args(arguments)
    if unknown := set(options.families) - set(families()):
        parser.error(f"no family {', '.join(sorted(unknown))}; there are {', '.join(families())}")
    if options.plots and not options.save:
        parser.error("--plots needs --save")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    return options


def run_family(bench: Bench, family: str) -> bool:
    """Whether it ran to its end. One family's failure does not cost the others their figures."""
    bench.family = family
    try:
        importlib.import_module(f"benchmarks.{family}").run(bench)
    except Exception:
        traceback.print_exc()
        return False
    return True


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    on_gpu = options.device == "cuda"
    machine = {
        "device": torch.cuda.get_device_name() if on_gpu else f"{platform.machine()} CPU",
        "torch": str(torch.__version__),
        "thinops": thinops.__version__,
    }
    print(", ".join(f"{key} {value}" for key, value in machine.items()))
    print("Ratios are speeds: above 1, thinops is faster. Memory is the peak above the inputs.")
    selection = {"only": options.only, "passes": options.passes, "peers": options.peers}
    failed = []
    if options.shared_memory and on_gpu:
        C.configure("sm80", False)
        C.limit_shared_memory(options.shared_memory * 1024)
    # Graphs cannot be captured on the default stream, and autograd remembers a tensor's stream.
    with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
        bench = Bench(options.device, budget_ms=options.budget, **selection)
        for family in options.families or families():
            finished = run_family(bench, family)
            rows = [row for row in bench.rows if row.family == family]
            if not finished or any(OURS in row.failures for row in rows):
                failed.append(family)
            if options.save and rows:
                options.save.mkdir(parents=True, exist_ok=True)
                save_csv(rows, machine, options.save / f"{family}.csv")
                if options.plots:
                    save_plots(rows, machine, options.save)
    if failed or not bench.rows:
        print(f"FAILED: {', '.join(failed)}" if failed else "No case matches.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
