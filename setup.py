"""Builds the CPU kernels of the fused optimizers. The rest of the build is in pyproject.toml.

The library is optional: without it, optlab compiles the kernels at first use.
"""

import runpy
from pathlib import Path

from setuptools import Extension, setup

ROOT = Path(__file__).resolve().parent
# Not imported, because the package needs torch and the build does not.
build = runpy.run_path(str(ROOT / "optlab/optim/fused/cpu/build.py"))

setup(
    ext_modules=[
        Extension(
            "optlab.optim.fused.cpu._kernels",
            sources=[path.relative_to(ROOT).as_posix() for path in build["SOURCES"]],
            depends=[path.relative_to(ROOT).as_posix() for path in build["HEADERS"]],
            extra_compile_args=build["compile_flags"](),
            extra_link_args=build["LINK_FLAGS"],
            optional=True,
        )
    ]
)
