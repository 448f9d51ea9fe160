"""Runs Python in a process of its own, for what depends on a fresh interpreter."""

import os
import subprocess
import sys
import textwrap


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
