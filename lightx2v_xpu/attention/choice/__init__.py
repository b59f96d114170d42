"""The choice of back end for `backend=None`: the fastest one that is correct, PyTorch included.

A call belongs to a class (`kinds`). For the first call of a class, each kernel is checked against
the reference (`check`, in a child process where a fault could end the job: `isolation`), and those
that pass race PyTorch (`contest`) on a part of that very call (`probe`). The result is kept on disk
(`store`) and shared between ranks (`ranks`); `chooser` ties these together.
"""

from lightx2v_xpu.attention.choice.chooser import block_list_backend, choose, follow

__all__ = ["block_list_backend", "choose", "follow"]
