import pytest


@pytest.fixture(autouse=True)
def hub_switched_off(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
