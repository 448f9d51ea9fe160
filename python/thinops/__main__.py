"""`python -m thinops info` and `python -m thinops run SCRIPT`."""

import argparse
import os
import platform
import re
from collections.abc import Iterator

import torch

import thinops
from thinops._extension import C
from thinops.compat import _script
from thinops.compat._install import served_names

WITHOUT_NVCC = (
    "not built, because the build found no nvcc or THINOPS_NO_CUDA was set. To get them, install "
    "the CUDA toolkit, put nvcc on PATH or set CUDA_HOME, and reinstall thinops with "
    "`pip install --force-reinstall --no-deps --no-cache-dir`"
)


def can_run(architectures: str, capability: int) -> bool:
    """Machine code serves its own major version from its minor one on, and PTX all later GPUs."""
    for number, suffix, ptx in re.findall(r"sm_(\d+)([af]?)(\+PTX)?", architectures):
        built = int(number)
        same_family = built // 10 == capability // 10 and suffix != "a"
        if built == capability or (built < capability and (ptx or same_family)):
            return True
    return False


def describe_gpu(index: int) -> str:
    major, minor = torch.cuda.get_device_capability(index)
    architectures, _ = C.build_info()
    try:
        path = f"the {C.cuda_path(index)} path"
    except RuntimeError as error:
        path = f"unusable: {error}"
    if architectures and major >= 8 and not can_run(architectures, 10 * major + minor):
        path = (
            f"unusable: thinops was built for {architectures}, which this GPU cannot run. "
            f"Reinstall it with {major}.{minor} in TORCH_CUDA_ARCH_LIST"
        )
    return f"{torch.cuda.get_device_name(index)} (compute capability {major}.{minor}), {path}"


def information() -> Iterator[tuple[str, str]]:
    architectures, toolkit = C.build_info()
    yield "thinops", f"{thinops.__version__} in {os.path.dirname(thinops.__file__)}"
    yield "python", platform.python_version()
    yield "torch", str(torch.__version__)
    yield "CUDA kernels", f"{architectures}, by CUDA {toolkit}" if toolkit else WITHOUT_NVCC
    yield "cpu", f"{platform.machine()}, {torch.get_num_threads()} threads, the cpu path"
    if not torch.cuda.is_available():
        yield "cuda", "torch finds no device" if torch.version.cuda else "this torch has no CUDA"
    else:
        yield from ((f"cuda:{i}", describe_gpu(i)) for i in range(torch.cuda.device_count()))
    for variable in ("THINOPS_PATH", "THINOPS_CHECK"):
        if value := os.environ.get(variable):
            yield variable, value


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m thinops", description=thinops.__doc__)
    parser.add_argument("--version", action="version", version=thinops.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print what was built and which path this machine gets")
    run = commands.add_parser("run", help="run a script on thinops in place of other libraries")
    run.add_argument(
        "--real",
        action="append",
        default=[],
        choices=sorted(served_names()),
        help="leave this package as it is; may be repeated",
    )
    run.add_argument("script")
    # argparse would otherwise list these as missing, along with the script.
    run.add_argument(
        "arguments", nargs=argparse.REMAINDER, help="the script's own"
    ).required = False
    options = parser.parse_args()
    if options.command == "info":
        for key, value in information():
            print(f"{key:<16}{value}")
    elif os.path.isfile(options.script):
        _script.run(options.script, options.arguments, options.real)
    else:
        run.error(f"there is no file {options.script}")


if __name__ == "__main__":
    main()
