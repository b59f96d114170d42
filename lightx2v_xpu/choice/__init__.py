"""The choice of kernel for any operation: the fastest one that is correct on this device, PyTorch included.

An `operation` sorts its calls into kinds. For the first call of a kind, each kernel is checked against the reference
(in a child process where a fault could end the job: `isolation`), and those that pass race PyTorch (`contest`). The
result is kept on disk (`store`) and shared between ranks (`ranks`); `chooser` ties these together.
"""

from lightx2v_xpu.choice.chooser import Choice, choose, follow, recall
from lightx2v_xpu.choice.operation import TORCH, Kernel, Operation, Standings, Trial

__all__ = ["TORCH", "Choice", "Kernel", "Operation", "Standings", "Trial", "choose", "follow", "recall"]
