"""What pyproject.toml cannot declare: the data folders and the optional CPU kernel."""

import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

# Folders beside the package that install inside it.
DATA = {"lightx2v_xpu.assets": "assets", "lightx2v_xpu.csrc": "csrc"}

# A plain C library, loaded with ctypes, so one build serves every Python and every torch.
CPU_KERNEL = Extension(
    "lightx2v_xpu.backends._cpu_kernel",
    sources=sorted(path.as_posix() for path in Path("csrc/cpu").glob("*.cpp")),
    depends=sorted(path.as_posix() for path in Path("csrc/cpu").glob("*.h")),
    language="c++",
    optional=True,
)


class BuildKernel(build_ext):
    def build_extension(self, ext: Extension) -> None:
        if self.compiler.compiler_type == "msvc":
            ext.extra_compile_args = ["/std:c++17", "/O2", "/openmp"]
        else:
            ext.extra_compile_args = [
                "-std=c++17",
                "-O2",
                "-g0",
                "-fopenmp",
                "-fno-strict-aliasing",
                "-fvisibility=hidden",
            ]
            ext.extra_link_args = ["-fopenmp"]
        super().build_extension(ext)

    def get_ext_filename(self, fullname: str) -> str:
        """With no tag of this Python's, so that backends/cpu.py finds it under any other."""
        return str(Path(*fullname.split("."))) + (".pyd" if sys.platform == "win32" else ".so")

    def get_export_symbols(self, ext: Extension) -> list[str]:
        """Not a Python module, so there is no PyInit function to export."""
        return []


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    packages=[*find_packages(include=["lightx2v_xpu*"]), *DATA],
    package_dir={"lightx2v_xpu": "lightx2v_xpu", **DATA},
    package_data={package: ["**/*"] for package in ("lightx2v_xpu", *DATA)},
    exclude_package_data={"": ["*.pyc", "*.so", "*.pyd"]},
    ext_modules=[CPU_KERNEL] if sysconfig.get_platform().endswith(("x86_64", "amd64")) else [],
    cmdclass={"build_ext": BuildKernel, "bdist_wheel": AnyPythonWheel},
)
