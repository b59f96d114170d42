from contextlib import contextmanager
from unittest import mock

from lightx2v_xpu.attention.sparse import check, control


@contextmanager
def free_planning():
    """A device on which only the kept blocks take time, so that even a small call is approximated."""
    with (
        mock.patch.object(control, "MIN_TOKENS", 256),
        mock.patch.object(check, "costs", lambda job, int8, name: check.Costs(0, 0, 0.8 if int8 else 0.99)),
        mock.patch.object(check.Costs, "plus", lambda costs, finish: costs),
    ):
        yield
