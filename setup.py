"""What pyproject.toml cannot declare: the data folders and the optional CPU kernel."""

from setuptools import find_packages, setup

# Folders beside the package that install inside it.
DATA = {"lightx2v_xpu.assets": "assets", "lightx2v_xpu.csrc": "csrc"}

setup(
    packages=[*find_packages(include=["lightx2v_xpu*"]), *DATA],
    package_dir={"lightx2v_xpu": "lightx2v_xpu", **DATA},
    package_data={package: ["**/*"] for package in DATA},
)
