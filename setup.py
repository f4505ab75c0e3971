"""Builds the one extension. FASTLIMIT_STRICT=1 turns every Cython and C warning into an error."""

import os
import sys
from glob import glob

from Cython.Build import cythonize
from Cython.Compiler import Options
from setuptools import Extension, setup

strict = os.environ.get("FASTLIMIT_STRICT") == "1"
Options.warning_errors = strict

if sys.platform == "win32":
    flags = ["/O2"]
else:
    flags = [
        "-O3",
        "-fno-strict-aliasing",  # cells, logs and rules are viewed through more than one type
        "-fno-tree-slp-vectorize",  # copying small structs as vectors stalls on their fields' stores
        "-fvisibility=hidden",
        # Cython cannot say "always inline", but passes on this calling convention, which 64-bit targets lack.
        "-D__fastcall=__attribute__((always_inline))",
        *(["-Wall", "-Werror"] if strict else []),
    ]

core = Extension(
    "fastlimit._core",
    ["src/_core.pyx"],
    include_dirs=["src"],
    depends=glob("src/platform/*.h"),
    extra_compile_args=flags,
)

setup(
    ext_modules=cythonize(
        core,
        build_dir="build",
        include_path=["src"],
        compiler_directives={
            "language_level": 3,
            "auto_pickle": False,
            "autotestdict": False,
            "binding": False,  # plain C methods, which the interpreter calls fastest
            "embedsignature": True,
            "embedsignature.format": "clinic",
            "annotation_typing": False,
            "cdivision": True,
            "freethreading_compatible": True,
        },
    )
)
