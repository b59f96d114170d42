"""A kernel's first run, in a child process, so that a crash or a hang cannot take the user's job with it."""

import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from lightx2v_xpu.choice.operation import LONGEST_MESSAGE, Kernel, Operation, Verdict
from lightx2v_xpu.errors import is_out_of_memory

# For importing torch and opening the device; then for compiling and running, on a slow laptop.
START_LIMIT = 120.0
TIME_LIMIT = 180.0
GRACE = 5.0
# How a process ends by its own fault. Any other end is another's doing: the user's, or a system short of memory.
CRASH_SIGNALS = {-signal.Signals[name] for name in ("SIGSEGV", "SIGILL", "SIGFPE", "SIGABRT")} | {-7}  # SIGBUS
WINDOWS_CRASHES = {
    3: "aborted",
    0xC0000005: "access violation",
    0xC000001D: "illegal instruction",
    0xC0000094: "division by zero",
    0xC00000FD: "stack overflow",
    0xC0000374: "heap corruption",
    0xC0000409: "fatal error",
}


def needed(device: torch.device) -> bool:
    """On Intel and AMD GPUs, whose drivers compile the kernels into code that we have never run."""
    return device.type == "xpu" or (device.type == "cuda" and torch.version.hip is not None)


def check_in_child[K: Kernel, V](operation: Operation[K, V], kernel: K, variant: V, device: torch.device) -> Verdict:
    """`Operation.check`, on a new instance of the kernel's class. They talk through files: drivers print."""
    try:
        with tempfile.TemporaryDirectory(prefix="lightx2v-xpu-", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            (folder / "task").write_bytes(pickle.dumps((operation, type(kernel), variant, device)))
            return _verdict(folder, _wait(_start(folder), folder))
    except OSError as error:
        return Verdict(f"its check could not start: {error}", lasting=False)


def _start(folder: Path) -> subprocess.Popen[bytes]:
    # As arguments: the embedded Python of ComfyUI for Windows ignores PYTHONPATH, and has no path to this package.
    paths = dict.fromkeys((*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])))
    program = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _child; _child()"
    with (folder / "log").open("wb") as log:
        command = [sys.executable, "-P", "-c", program, str(folder), *paths]
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def _wait(child: subprocess.Popen[bytes], folder: Path) -> int | None:
    """The exit status, or None at the time limit. Whatever happens, the child and its compilers end."""
    deadline = time.monotonic() + START_LIMIT
    try:
        while child.poll() is None and not (folder / "started").exists():
            if time.monotonic() > deadline:
                return None
            time.sleep(0.05)
        return child.wait(TIME_LIMIT)
    except subprocess.TimeoutExpired:
        return None
    finally:
        if child.returncode is None:
            with suppress(psutil.Error):
                for process in psutil.Process(child.pid).children(recursive=True):
                    process.kill()
            child.kill()
            with suppress(subprocess.TimeoutExpired):  # A process stuck in a driver may never exit.
                child.wait(GRACE)


def _verdict(folder: Path, status: int | None) -> Verdict:
    if (folder / "verdict").exists():
        verdict: Verdict = pickle.loads((folder / "verdict").read_bytes())
        return verdict
    ending = "no answer within the time limit" if status is None else _describe(status)
    last_words = " ".join((folder / "log").read_text(errors="replace").split())[-LONGEST_MESSAGE:]
    detail = f"{ending}: {last_words}" if last_words else ending
    if not (folder / "started").exists():
        return Verdict(f"its check could not start ({detail})", lasting=False)
    # A driver resets a GPU that hangs within seconds, which raises. So a time-out is more likely a slow compiler.
    crashed = status in CRASH_SIGNALS or status in WINDOWS_CRASHES
    what = "crashed" if crashed else "hung" if status is None else "was stopped"
    return Verdict(f"it {what} ({detail})", lasting=crashed and not is_out_of_memory(RuntimeError(last_words)))


def _describe(status: int) -> str:
    if status < 0:
        return signal.strsignal(-status) or f"signal {-status}"
    return WINDOWS_CRASHES.get(status, f"exit status {status}")


def _child() -> None:
    folder = Path(sys.argv[1])
    # In case the parent is gone by then.
    faulthandler.dump_traceback_later(START_LIMIT + TIME_LIMIT + GRACE, exit=True)
    operation, kernel_class, variant, device = pickle.loads((folder / "task").read_bytes())
    torch.zeros(1, device=device).item()
    (folder / "started").touch()
    (folder / "draft").write_bytes(pickle.dumps(operation.check(kernel_class(), variant, device, under_load=True)))
    (folder / "draft").rename(folder / "verdict")
    os._exit(0)  # Drivers can crash or hang while they shut down.
