"""Intel's offline compiler, which turns SPIR-V into a GPU's own code as the driver would.

Only Debian sid packages one that knows Battlemage, Lunar Lake and Panther Lake. It is unpacked into build/, with
the C library that it needs, and nothing is installed on the system.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tools.xe import BUILD

UNPACKED = BUILD / "ocloc"
PACKAGES = ("intel-ocloc", "libigc2", "libigdfcl2")
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


class Compiled(NamedTuple):
    assembly: str
    environment: dict[str, str]
    """What the kernel asks of the device, such as `grf_count` and `spill_size`."""
    unresolved: list[str]
    """ocloc reports success even when it does not know a built-in."""


class Ocloc(NamedTuple):
    command: Sequence[str]

    def run(self, *arguments: str | Path, folder: str | None = None) -> str:
        done = subprocess.run([*self.command, *arguments], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"ocloc {' '.join(map(str, arguments))} failed:\n{done.stdout}{done.stderr}")
        return done.stdout.strip()

    def extensions(self, device: str) -> set[str]:
        with tempfile.TemporaryDirectory() as folder:  # it also writes the answer to a file
            return set(self.run("query", "CL_DEVICE_EXTENSIONS", "-device", device, folder=folder).split())

    def compile(self, spirv: Path, device: str, options: str) -> Compiled:
        with tempfile.TemporaryDirectory() as folder:
            build = ("-spirv_input", "-file", spirv, "-options", options, "-output", "kernel", "-output_no_suffix")
            self.run("compile", "-device", device, *build, folder=folder)
            self.run("disasm", "-device", device, "-file", "kernel.bin", "-dump", "parts", folder=folder)
            symbols = subprocess.check_output(["readelf", "--syms", "--wide", "kernel.bin"], cwd=folder, text=True)
            return Compiled(
                Path(folder, "parts/.text.attention.asm").read_text(),
                dict(re.findall(r"(\w+): +(\w+)$", Path(folder, "parts/.ze_info").read_text(), re.MULTILINE)),
                re.findall(r" UND (?!__INTEL_PATCH)(\S+)", symbols),  # the driver fills those in
            )


def from_sid() -> Ocloc:
    if not UNPACKED.exists():
        _unpack()
    libraries = UNPACKED / "usr/lib/x86_64-linux-gnu"
    program = min(UNPACKED.glob("usr/bin/ocloc*"))
    return Ocloc([str(libraries / "ld-linux-x86-64.so.2"), "--library-path", str(libraries), str(program)])


def _unpack() -> None:
    mirror = _debian_mirror()
    print(f"Unpacking Debian sid's ocloc into {UNPACKED}", flush=True)
    BUILD.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=BUILD) as name:
        folder = Path(name)
        folder.chmod(0o755)  # apt downloads as a user of its own
        for part in ("lists/partial", "archives/partial"):
            (folder / part).mkdir(parents=True)
        (folder / "status").touch()
        (folder / "sid.list").write_text(f"deb [signed-by={KEYRING}] {mirror} sid main\n")
        places = {
            "Etc::sourcelist": folder / "sid.list",
            "Etc::sourceparts": "-",
            "State": folder,
            "State::status": folder / "status",
            "Cache": folder,
        }
        apt = ["apt-get", "-qq", *(f"-oDir::{name}={place}" for name, place in places.items())]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", *PACKAGES], check=True)
        for package in folder.glob("archives/*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, folder / "root"], check=True)
        (folder / "root").rename(UNPACKED)


def _debian_mirror() -> str:
    """The one that this system's apt uses."""
    query = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    for address in subprocess.check_output(query, text=True).split() if shutil.which("apt-get") else ():
        if address.endswith("/debian/"):
            return address
    sys.exit("This is not Debian. Install a recent ocloc from Intel's compute runtime, and name it with --ocloc.")
