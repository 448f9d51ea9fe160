"""Runs a script that was written for the other libraries."""

import functools
import os
import runpy
import sys
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from thinops.compat._imports import ImportHook
from thinops.compat._install import install, served_names

OLD_QUANTILES = (0.5, 0.2, 0.8)
OLD_HINTS = ("record_clocks", "fast_flush")


def banner(real: Sequence[str]) -> str:
    lines = ["thinops serves these names, so whatever the script reports for them is thinops' own:"]
    for package, table in sorted(served_names().items()):
        names = sorted(
            {name for attributes in table.values() for name in attributes} - {"__version__"},
            key=str.lower,
        )
        text = f"{package}: {'left real' if package in real else ', '.join(names)}"
        lines += textwrap.wrap(text, 100, initial_indent="  ", subsequent_indent="      ")
    if "triton" not in real:
        lines.append("The script's own do_bench calls without quantiles give (median, 20%, 80%).")
    return "\n".join(lines)


def with_old_results(do_bench: Callable[..., Any], script: str) -> Callable[..., Any]:
    """Triton 2.0's conventions for calls made from the file `script`.

    Other callers, such as autotuners, expect today's single number.
    """

    @functools.wraps(do_bench)
    def wrapper(*args: Any, **options: Any) -> Any:
        if sys._getframe(1).f_code.co_filename != script:
            return do_bench(*args, **options)
        options = {key: value for key, value in options.items() if key not in OLD_HINTS}
        quantiles = options.pop("percentiles", OLD_QUANTILES)
        if quantiles and len(args) < 5 and not options.keys() & {"quantiles", "return_mode"}:
            return tuple(_listed(do_bench(*args, **options, quantiles=list(quantiles))))
        return do_bench(*args, **options)

    return wrapper


def _listed(times: float | Sequence[float]) -> Sequence[float]:
    return times if isinstance(times, Sequence) else [times]


def run(script: str, arguments: Sequence[str], real: Sequence[str]) -> None:
    """As `python SCRIPT ARGUMENTS` would, after `install`."""

    def patch_do_bench() -> None:
        testing: Any = sys.modules.get("triton.testing")
        if hasattr(testing, "do_bench"):
            testing.do_bench = with_old_results(testing.do_bench, path)

    path = os.path.abspath(script)
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    install(real=real)
    if "triton" not in real:
        ImportHook("triton", patch_do_bench).attach()
    print(banner(real), file=sys.stderr, flush=True)
    sys.argv = [script, *arguments]
    runpy.run_path(path, run_name="__main__")
