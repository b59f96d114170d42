"""The errors that front ends show as one line, and how to tell them from others."""

import re
import subprocess
import traceback

DEVICE_LOST = (
    "The GPU stopped responding, as Intel's do when their memory fills or a kernel runs too long. Fix: close other "
    "programs that use it and start again, with a lower --max-memory. If it recurs, update the driver and run "
    "`lightx2v-xpu doctor --report`."
)


class UserError(Exception):
    """Something that the user can put right. The message names the cause and, if there is one, the fix."""


def explain(error: BaseException) -> str | None:
    """The one line to show for `error`, or None if it is a bug, which deserves its traceback."""
    if isinstance(error, UserError):
        return str(error)
    return DEVICE_LOST if is_device_lost(error) else None


def is_device_lost(error: BaseException) -> bool:
    """Whether the GPU is of no more use to this process. Level Zero's "out of resources" is not recoverable."""
    return _says(error, r"DEVICE_LOST|DEVICE_REQUIRES_RESET|UR_RESULT_ERROR_(OUT_OF_RESOURCES|UNKNOWN)")


def is_out_of_memory(error: BaseException) -> bool:
    """torch, Level Zero, oneDNN, cuDNN and the host's allocators each report it in their own words."""
    words = (
        r"(?i)out.?of.?(\w+.)?memory|alloc_failed|bad.alloc|(can't|cannot|not enough) (allocate )?memory"
        r"|failed to allocate .* memory|memory block with size larger than|paging file is too small"
    )
    return (isinstance(error, MemoryError) or _says(error, words)) and not is_device_lost(error)


def is_circumstantial(error: BaseException) -> bool:
    """Whether the machine's state is to blame, so that the same code may work once the user has mended that."""
    if isinstance(error, OSError | ImportError | subprocess.SubprocessError) or is_out_of_memory(error):
        return True
    # Intel's Triton reports a failed build of its launcher, as for a missing header, as a plain RuntimeError.
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__))
    return "triton.runtime.build" in modules or (error.__cause__ is not None and is_circumstantial(error.__cause__))


def _says(error: BaseException, pattern: str) -> bool:
    return bool(re.search(pattern, f"{type(error).__name__}: {error}"))
