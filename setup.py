"""Adds the compiled core to the package that pyproject.toml describes."""

import os
import sys
from pathlib import Path

from setuptools import Extension, setup

sys.path.insert(0, str(Path(__file__).resolve().parent))

from build_tools import toolkit
from build_tools.cmake_build import CMakeBuild
from build_tools.errors import reported

with reported():
    compiler = toolkit.requirements(os.environ)

setup(
    ext_modules=[Extension("transformer_engine.common._core", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    setup_requires=compiler,  # pip adds these to the isolated build environment
)
