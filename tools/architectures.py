"""Compiles each family's main kernel for the GPUs that tests never meet.

`python -m tools.architectures` fails on a warning or a spill. It needs CUDA 12.8 or newer.
"""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from tools import extension, toolchain

# The sources preprocess alike for each pair, so one PTX serves both.
ARCHITECTURES = ((86, 89), (100, 120))
# A source, and what the mangled names of its bf16 kernels for a head size of 128 have in them.
KERNELS = {
    "attention/fwd_sm80.cu": "4bf16.*ForwardShapeILi128E",
    "nsa/select_union_sm80.cu": "4bf16Li128E",
    "nsa/select_sm80.cu": "4bf16.*MemoryILi128ELi128E(?:Li32E|E)",
    "blocksparse/matmul_sm80.cu": "4bf16",
    "conv/channel_last_bwd_sm80.cu": "4bf16",
    "loss/bwd.cu": "4bf16",
}


def faults(nvcc: str, source: str, architectures: tuple[int, ...]) -> list[str]:
    def run(*arguments: str | Path) -> str:
        done = subprocess.run(
            [nvcc, *arguments], cwd=extension.ROOT, capture_output=True, text=True, check=False
        )
        return "" if done.returncode == 0 else f"{source}:\n{done.stdout}{done.stderr}"

    with tempfile.TemporaryDirectory() as folder:
        ptx, cubin = Path(folder, "kernels.ptx"), Path(folder, "kernels.cubin")
        flags = ["-std=c++17", "-O3", "-Icsrc", "-DTHINOPS_CUDA", "-Werror=all-warnings", "-ptx"]
        if fault := run(*flags, f"-arch=compute_{architectures[0]}", f"csrc/{source}", "-o", ptx):
            return [fault]
        entries = re.findall(rf"\.entry (\w*{KERNELS[source]}\w*)", ptx.read_text())
        if not entries:
            return [f"{source} has no kernel that matches {KERNELS[source]}"]
        options = ",".join(["-Werror", "-warn-spills", *(f"--entry={name}" for name in entries)])
        targets = (f"-arch=sm_{number}" for number in architectures)
        results = [
            run("-cubin", target, f"-Xptxas={options}", ptx, "-o", cubin) for target in targets
        ]
    return list(filter(None, results))


def main() -> int:
    nvcc = toolchain.find_nvcc()
    if nvcc is None:
        sys.exit("nvcc was not found")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(lambda job: faults(nvcc, *job), product(KERNELS, ARCHITECTURES))
        found = [fault for result in results for fault in result]
    print("\n".join(found) or "no warning and no spill")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
