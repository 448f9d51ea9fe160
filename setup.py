"""Hands the extension's build to tools/extension.py; pyproject.toml has everything else."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent))

from tools import extension, toolchain

toolchain.check_python()  # before setuptools refuses the wheel's tag


class BuildExtension(build_ext):  # type: ignore[misc]
    def build_extension(self, ext: Extension) -> None:
        extension.build(Path(self.get_ext_fullpath(ext.name)).resolve())


setup(
    ext_modules=[Extension("thinops._C", sources=[], py_limited_api=True)],
    cmdclass={"build_ext": BuildExtension},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
