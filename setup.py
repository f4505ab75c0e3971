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
    flags = []  # setuptools already passes /O2
else:
    flags = [
        "-O3",
        "-fwrapv",  # among Python's own flags, but a CFLAGS variable replaces those
        "-fno-strict-aliasing",  # cells, logs and rules are viewed through more than one type
        "-fno-tree-slp-vectorize",  # copying small structs as vectors stalls on their fields' stores
        "-fvisibility=hidden",
        "-Werror=implicit-function-declaration",  # or a missing builtin gives a module that will not load
        # Cython cannot say "always inline", but passes on this calling convention, which 64-bit targets lack.
        # Without it, `allow` takes 44 ns under Clang in place of 29.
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
