"""Builds the kernels once for each instruction set and precision, from one source."""

import os
import sysconfig
from pathlib import Path

import numpy as np
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ENGINE = Path("bpfast/engine")
GENERATED = Path("build/generated")

# Each instruction set's compiler flags, and then each module's.
TARGETS = {"baseline": ["-DBPFAST_BYTES=16"]}
if sysconfig.get_platform().endswith(("x86_64", "amd64")):
    TARGETS["avx2"] = ["-DBPFAST_BYTES=32", "-mavx2", "-mfma"]
    TARGETS["avx512"] = ["-DBPFAST_BYTES=64", "-mavx512f", "-mavx512dq", "-mfma", "-mprfchw"]
MODULES = {
    f"{target}_float{bits}": [*flags, f"-DBPFAST_BITS={bits}"]
    for target, flags in TARGETS.items()
    for bits in (32, 64)
}
if "avx512" in TARGETS:
    BFLOAT16 = ["-DBPFAST_PAIRS", "-mavx512bf16", "-mavx512bw"]
    MODULES["avx512_bfloat16"] = MODULES["avx512_float32"] + BFLOAT16

# Without contraction, a formula rounds the same way wherever it is inlined.
FLAGS = ["-O3", "-g0", "-ffp-contract=off", "-fno-math-errno"]
# Unlike CFLAGS, these come last, so that they can lower the optimisation for a sanitizer.
FLAGS += os.environ.get("BPFAST_CFLAGS", "").split()
DIRECTIVES = {
    "language_level": 3,
    "boundscheck": False,
    "wraparound": False,
    "initializedcheck": False,
    "cdivision": True,
}


def extension(name: str, source: Path, flags: list[str]) -> Extension:
    return Extension(
        f"bpfast.engine.{name}",
        [source.as_posix()],
        include_dirs=[ENGINE.as_posix(), np.get_include()],
        depends=[(ENGINE / "simd.h").as_posix()],
        extra_compile_args=FLAGS + flags,
    )


def kernels(name: str) -> Extension:
    # Each module needs a source of its own, or two would share one object file.
    stub = GENERATED / f"{name}.pyx"
    if not stub.exists():
        stub.parent.mkdir(parents=True, exist_ok=True)
        stub.write_text('include "kernels.pxi"\n')
    return extension(name, stub, MODULES[name])


class BuildKernels(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()


setup(
    cmdclass={"build_ext": BuildKernels},
    ext_modules=cythonize(
        [
            extension(name, ENGINE / f"{name}.pyx", [])
            for name in ("cpu", "team", "source", "shuffle")
        ]
        + [kernels(name) for name in MODULES],
        build_dir="build/c",
        include_path=[".", ENGINE.as_posix()],
        compiler_directives=DIRECTIVES,
    ),
)
