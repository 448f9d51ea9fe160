"""An incremental, parallel build of the extension module, which never imports torch.

`python -m tools.extension` builds it in place. ptxas' report on each kernel is left beside the
object files, as build/objects/**/*.log.
"""

import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools import toolchain

ROOT = Path(__file__).resolve().parent.parent
IN_PLACE = ROOT / "python/thinops/_C.abi3.so"
SLOW_CODE = re.compile(r".*(?: [1-9]\d* bytes spill stores|Potential Performance Loss).*")


def sources(pattern: str) -> list[Path]:
    return sorted(path.relative_to(ROOT) for path in ROOT.glob(pattern))


def is_current(output: Path, command: list[str], inputs: list[Path]) -> bool:
    try:
        built = output.stat().st_mtime_ns
        same_command = output.with_name(output.name + ".command").read_text() == shlex.join(command)
        return same_command and all((ROOT / path).stat().st_mtime_ns <= built for path in inputs)
    except FileNotFoundError:
        return False


def make(output: Path, command: list[str], inputs: list[Path]) -> None:
    """Runs `command` unless `output` came from the same command and is newer than its inputs."""
    if is_current(output, command, inputs):
        return
    output.parent.mkdir(parents=True, exist_ok=True)
    output.unlink(missing_ok=True)
    print(f"building {output.parent.name}/{output.name}", flush=True)
    done = subprocess.run(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    output.with_name(output.name + ".log").write_text(done.stdout)
    if done.returncode != 0:
        raise RuntimeError(f"{shlex.join(command)}\n{done.stdout}")
    remarks = done.stdout if "warning" in done.stdout else "\n".join(SLOW_CODE.findall(done.stdout))
    if remarks:
        print(f"{output.name}:\n{remarks}", file=sys.stderr)
    output.with_name(output.name + ".command").write_text(shlex.join(command))


def compile_source(source: Path, command: list[str], folder: Path) -> Path:
    output = folder / f"{source}.o"
    rule = folder / f"{source}.d"
    inputs = [source]
    if rule.exists():
        inputs += map(Path, shlex.split(rule.read_text().replace("\\\n", " ").partition(":")[2]))
    rule_name, output_name = (os.path.relpath(path, ROOT) for path in (rule, output))
    make(output, [*command, "-MMD", "-MF", rule_name, "-c", str(source), "-o", output_name], inputs)
    return output


def build_module(
    commands: dict[Path, list[str]], libraries: list[str], folder: Path, target: Path
) -> None:
    """Compiles each source with its command into `folder`, and links the objects as `target`."""
    slowest_first = sorted(commands, key=lambda p: (p.suffix == ".c", -(ROOT / p).stat().st_size))
    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)) as pool:
        objects = sorted(pool.map(lambda p: compile_source(p, commands[p], folder), slowest_first))
    module = folder / target.name
    link = [*toolchain.link_command(), *map(str, objects), *libraries, "-ldl", "-lpthread", "-lm"]
    make(module, [*link, "-o", str(module)], objects)
    # A new file, because overwriting a loaded library crashes the processes that use it.
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    target.write_bytes(module.read_bytes())


def build(target: Path = IN_PLACE) -> None:
    toolchain.check_python()
    nvcc = toolchain.find_nvcc()
    cuda = toolchain.Cuda(nvcc) if nvcc else None
    c_command = toolchain.c_command(cuda.defines() if cuda else [])
    commands = dict.fromkeys(sources("csrc/**/*.c"), c_command)
    if cuda:
        commands |= {path: line for path in sources("csrc/**/*.cu") if (line := cuda.command(path))}
    else:
        print("thinops: no nvcc, so only the CPU kernels are built", file=sys.stderr)
    folder = ROOT / "build" / ("objects" if cuda else "objects-cpu")
    build_module(commands, cuda.libraries() if cuda else [], folder, target)


if __name__ == "__main__":
    build()
