"""Intel's driver and offline compiler, from Debian sid: no other release has ones that know Battlemage and later.

They are unpacked into build/, with the C library that they need, and nothing is installed on the system.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

from tools.xe import BUILD

ROOT = BUILD / "sid"
LIBRARIES = ROOT / "usr/lib/x86_64-linux-gnu"
PACKAGES = ("intel-ocloc", "libigc2", "libigdfcl2", "libze1", "libze-intel-gpu1")
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")


def missing() -> str | None:
    return None if ROOT.exists() or _mirror() else "Intel's driver and compiler are fetched with Debian's apt"


def runner() -> list[str]:
    """What to put before a program, to run it on sid's libraries."""
    if reason := missing():
        sys.exit(reason)
    BUILD.mkdir(exist_ok=True)
    with FileLock(BUILD / "sid.lock"):
        if not ROOT.exists():
            _unpack()
    return [str(LIBRARIES / "ld-linux-x86-64.so.2"), "--library-path", str(LIBRARIES)]


def _unpack() -> None:
    print(f"Unpacking Debian sid's Intel driver and compiler into {ROOT}", flush=True)
    with tempfile.TemporaryDirectory(dir=BUILD) as name:
        folder = Path(name)
        folder.chmod(0o755)  # apt downloads as a user of its own
        for part in ("lists/partial", "archives/partial"):
            (folder / part).mkdir(parents=True)
        (folder / "status").touch()
        (folder / "sid.list").write_text(f"deb [signed-by={KEYRING}] {_mirror()} sid main\n")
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
        (folder / "root").rename(ROOT)


def _mirror() -> str | None:
    """The one that this system's apt uses."""
    query = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    addresses = subprocess.check_output(query, text=True).split() if shutil.which("apt-get") else ()
    return next((address for address in addresses if address.endswith("/debian/")), None)
