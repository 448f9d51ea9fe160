"""Runs Python in other processes: a fresh interpreter, or the ranks of a process group."""

import datetime
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import textwrap

import torch
import torch.distributed as dist

LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


def run_python(*arguments, cwd=None, status=0, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {key: str(value) for key, value in environment.items()},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def run_code(code, **options):
    return run_python("-c", textwrap.dedent(code), **options)


def _run_rank(rank, ranks, backend, store, function, arguments):
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, NCCL_SOCKET_IFNAME=LOOPBACK)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    timeout = datetime.timedelta(seconds=300)
    dist.init_process_group(backend, f"file://{store}", timeout, ranks, rank)
    function(*arguments)
    dist.destroy_process_group()


def run_ranks(ranks, function, *arguments, backend="gloo"):
    """Calls `function` in each rank of a group on loopback. They share one import of torch."""
    multiprocessing.set_forkserver_preload(["pytest", "torch", "torch._dynamo"])
    with tempfile.TemporaryDirectory() as folder:
        options = ranks, backend, f"{folder}/store", function, arguments
        torch.multiprocessing.start_processes(_run_rank, options, ranks, start_method="forkserver")
