import pytest

from lightx2v_xpu import backends
from lightx2v_xpu.attention.layer import Layer


@pytest.fixture
def kernel_calls(monkeypatch):
    """Each call that reaches the `cpu` kernel's launcher."""
    backend, calls = backends.get("cpu"), []
    run = backend.run
    monkeypatch.setattr(backend, "run", lambda call: calls.append(call) or run(call), raising=False)
    return calls


@pytest.fixture
def budgets(monkeypatch):
    """Each budget that a layer hands to attention, with the call's query and key lengths."""
    given, budget = [], Layer.budget

    def spy(self, queries, keys):
        given.append((queries, keys, budget(self, queries, keys)))
        return given[-1][-1]

    monkeypatch.setattr(Layer, "budget", spy)
    return given
