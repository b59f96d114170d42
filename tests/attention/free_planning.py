from contextlib import contextmanager
from unittest import mock

from lightx2v_xpu.attention.sparse import control
from lightx2v_xpu.attention.sparse.costs import Costs


@contextmanager
def free_planning():
    """A device on which only the kept blocks take time, so that even a small call is approximated."""
    with (
        mock.patch.object(control, "MIN_TOKENS", 256),
        mock.patch.object(control, "timed", lambda job, int8, name: Costs(0, 0, 0.8 if int8 else 0.99)),
        mock.patch.object(Costs, "plus", lambda costs, finish: costs),
    ):
        yield
