"""The error that front ends show as one line, and how to recognise a full memory."""

import re


class UserError(Exception):
    """Something that the user can put right. The message names the cause and, if there is one, the fix."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch, Level Zero, oneDNN, cuDNN and the CPU allocator each report it in their own words."""
    words = r"out.?of.?(\w+.)?(memory|resources)|alloc_failed|(can't|not enough) (allocate )?memory"
    return isinstance(error, MemoryError) or bool(re.search(words, f"{type(error).__name__}: {error}", re.IGNORECASE))
