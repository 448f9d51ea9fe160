"""Runs clang-tidy with the build's include paths: `python -m tools.tidy [FILE.c ...]`."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tools import extension, toolchain

AS_WITH_CUDA = [
    *["-DTHINOPS_CUDA", "-DTHINOPS_SM90"],
    *['-DTHINOPS_ARCHITECTURES=""', '-DTHINOPS_TOOLKIT=""'],
]


def is_tidy(source: str) -> bool:
    compiler = toolchain.from_environment("CC", "cc")
    flags = toolchain.c_command(AS_WITH_CUDA)[len(compiler) :]
    command = ["clang-tidy", "--quiet", source, "--", *flags]
    done = subprocess.run(command, cwd=extension.ROOT, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        print(done.stdout + done.stderr, file=sys.stderr)
    return done.returncode == 0


if __name__ == "__main__":
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(
            pool.map(is_tidy, sys.argv[1:] or map(str, extension.sources("csrc/**/*.c")))
        )
    sys.exit(not all(results))
