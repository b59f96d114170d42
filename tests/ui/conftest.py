import os
import queue
import shutil
import threading

import pytest


@pytest.fixture(scope="session")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("needs chromium")
    playwright.expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        running = driver.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        yield running
        running.close()


class Gate:
    """Holds a run after a given number of steps, so that no test depends on how long anything takes."""

    def __init__(self):
        self.steps = []
        self._at, self._open, self._reached = None, threading.Event(), queue.Queue()

    def close(self, after):
        self._at = after
        self._open.clear()

    def wait(self):
        self._reached.get(timeout=120)

    def open(self):
        self._at = None
        self._open.set()

    def passing(self, done):
        self.steps.append(done)
        if done == self._at:
            self._reached.put(done)
            self._open.wait(120)


@pytest.fixture
def gate(monkeypatch):
    from lightx2v_xpu.ui.runs import Run

    made, plain = Gate(), Run.on_step

    def on_step(run, stage, done, total):
        plain(run, stage, done, total)
        made.passing(done)

    monkeypatch.setattr(Run, "on_step", on_step)
    yield made
    made.open()
