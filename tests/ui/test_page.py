"""The page, served on loopback and driven in headless Chromium."""

import io
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from PIL import Image

from lightx2v_xpu.generation import Settings, load_pipeline
from tests import tiny

pytest.importorskip("gradio")
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

from lightx2v_xpu.ui import markup, serve  # noqa: E402
from lightx2v_xpu.ui.jobs import Cancelled, Jobs  # noqa: E402


@pytest.fixture(scope="module")
def pipe():
    """LTX takes an image or none."""
    return load_pipeline(tiny.folder("ltx"), "cpu", dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def server(pipe):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADIO_SERVER_NAME", "127.0.0.2")  # It must not be heeded.
        running = serve(pipe, backend="cpu", block=False)
    yield running
    running.close()


@pytest.fixture(scope="module")
def outside_requests():
    return []


@pytest.fixture(scope="module")
def page(server, outside_requests):
    """One page for all the tests, since loading it takes longer than any of them."""
    chromium = shutil.which("chromium")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("needs chromium")

    def refuse(route):
        outside_requests.append(route.request.url)
        route.abort()

    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        tab = browser.new_page()
        tab.set_default_timeout(30_000)
        tab.route(lambda url: not url.startswith(server.local_url), refuse)
        tab.goto(server.local_url)
        tab.get_by_role("button", name="Settings").click()
        yield tab
        browser.close()


def submit(page, button, prompt="a cat runs", **fields):
    page.get_by_role("textbox", name="Prompt").first.fill(prompt)
    for label, value in ({"Width": 64, "Steps": 2, "Seed": 0} | fields).items():
        page.get_by_label(label, exact=True).fill(str(value))
    page.get_by_role("button", name=button, exact=True).click()


def played(page, side, seed, folder):
    """The metadata of the video that the page shows, once the browser has decoded it."""
    video = page.locator(f"#{side} video[src*='seed{seed}']")
    expect(video).to_have_js_property("videoWidth", 64)
    (file := folder / f"{side}.mp4").write_bytes(page.request.get(video.get_attribute("src")).body())
    return tiny.read_mp4(file)[2]


def test_generate(page, tmp_path):
    page.get_by_label("number input for Tolerance").fill("0.05")
    submit(page, "Generate", "a red dog", Seed=11)
    made = played(page, "accelerated", 11, tmp_path)
    assert (made["prompt"], made["seed"], made["tolerance"], made["image"]) == ("a red dog", 11, 0.05, False)
    assert list(made["backend"]) == ["cpu"]
    expect(page.locator("#status")).to_contain_text("64\N{MULTIPLICATION SIGN}32")


def test_compare(page, tmp_path):
    submit(page, "Compare", Seed=12)
    assert played(page, "stock", 12, tmp_path)["backend"] == "stock"
    assert list(played(page, "accelerated", 12, tmp_path)["backend"]) == ["cpu"]
    expect(page.locator("#status dt")).to_have_text(["Stock", "Accelerated", "Speed-up", "PSNR"])
    left, right = (page.locator(side).bounding_box() for side in ("#stock", "#accelerated"))
    assert left["y"] == right["y"]


def test_cancel_stops_the_work_and_the_next_request_runs(page, pipe, tmp_path):
    passes = []
    slow = pipe.transformer.register_forward_hook(lambda *_: passes.append(threading.Event().wait(0.1)))
    try:
        submit(page, "Generate", Steps=1000)
        expect(page.locator("#status")).to_contain_text("/1000")
        page.get_by_role("button", name="Cancel").click()
        expect(page.locator("#status")).to_contain_text("Cancelled")
        submit(page, "Generate", Seed=13)
        assert played(page, "accelerated", 13, tmp_path)["steps"] == 2
    finally:
        slow.remove()
    assert len(passes) < 1000


@pytest.mark.parametrize(
    ("changes", "message"), [({"Width": 70}, "Nearest valid: 64 and 96"), ({"prompt": " "}, "prompt is empty")]
)
def test_bad_settings_are_explained(page, changes, message):
    submit(page, "Generate", **changes)
    expect(page.locator("#status").get_by_role("alert")).to_contain_text(message)


def test_an_unreadable_image_is_explained_and_a_good_one_is_used(page, tmp_path):
    def upload(data):
        page.locator("input[type=file]").first.set_input_files(
            {"name": "a.png", "mimeType": "image/png", "buffer": data}
        )

    upload(b"not a picture")
    expect(page.locator("#status")).to_contain_text("not an image")
    Image.new("RGBA", (80, 40), "red").save(good := io.BytesIO(), "PNG")
    upload(good.getvalue())
    expect(page.locator("img[src*='a.png']")).to_have_js_property("naturalWidth", 80)
    submit(page, "Generate", Seed=14)
    assert played(page, "accelerated", 14, tmp_path)["image"]
    page.get_by_label("Remove Image").click()


def test_it_stays_on_this_machine(page, server, outside_requests):
    listening = [each.laddr.ip for each in psutil.Process().net_connections() if each.laddr.port == server.server_port]
    assert set(listening) == {"127.0.0.1"}
    assert not server.analytics_enabled
    assert outside_requests == []


def test_text_in_a_message_stays_text():
    assert "<img" not in markup.notice("<img src=x>") + markup.header("<img src=x>", "")


def test_visitors_take_turns_and_cancel_only_their_own(pipe):
    jobs, seen, started, resume = Jobs(pipe, "cpu"), [], threading.Event(), threading.Event()

    def run(visitor):
        def show(stage, done, total):
            seen.append(visitor)
            started.set()
            resume.wait(30)

        return jobs.run(visitor, Settings("a cat"), 0.0, False, show)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(run, "first")
        started.wait(30)
        second = pool.submit(run, "second")
        jobs.cancel("first")
        resume.set()
        with pytest.raises(Cancelled):
            first.result()
        assert second.result().file.is_file()
    assert seen == ["first", "second", "second", "second"]
