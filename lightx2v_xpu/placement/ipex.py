"""intel-extension-for-pytorch, which ends the process when imported beside the wrong torch.

Its version is therefore read from the installed metadata, and it is imported only if that matches.
"""

import logging
from importlib import import_module, metadata
from typing import NamedTuple

import torch
from packaging.version import Version

log = logging.getLogger(__name__)

PACKAGE = "intel-extension-for-pytorch"
XPU_BUILD = "https://pytorch-extension.intel.com/installation"


class Status(NamedTuple):
    version: str | None
    usable: bool
    message: str


def status() -> Status:
    try:
        version = metadata.version(PACKAGE)
    except metadata.PackageNotFoundError:
        return Status(None, False, "not installed, and not needed")
    ipex, built_for = Version(version), Version(torch.__version__)
    if ipex.release[:2] != built_for.release[:2]:
        return Status(
            version,
            False,
            f"{version} needs torch {ipex.major}.{ipex.minor} and would end the process beside {built_for}, "
            f"so it is not imported. It is archived and not needed: pip uninstall {PACKAGE}",
        )
    if (ipex.local == "xpu") != (torch.version.xpu is not None):
        return Status(
            version,
            False,
            f"{version} and torch {built_for} are builds for different devices, so it is not imported. "
            f"Intel's +xpu build is at {XPU_BUILD}",
        )
    return Status(version, True, f"{version} matches torch {built_for}, and is imported before placement")


def import_if_usable() -> None:
    """Register its operators, if that is safe."""
    if status().usable:
        try:
            import_module(PACKAGE.replace("-", "_"))
        except (ImportError, OSError) as error:
            log.warning("Going on without %s, which failed to load: %s", PACKAGE, error)
