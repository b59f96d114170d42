"""The page, served on loopback and driven in headless Chromium."""

import io
import re
import stat
from contextlib import ExitStack, closing

import diffusers
import psutil
import pytest
import safetensors.torch
import torch
from PIL import Image

from lightx2v_xpu.generation import Lora, read_image, read_record
from tests import tiny

pytest.importorskip("gradio")
expect = pytest.importorskip("playwright.sync_api").expect

from lightx2v_xpu.ui import gallery, serve  # noqa: E402

WIDE, NARROW = {"width": 1280, "height": 900}, {"width": 390, "height": 700}
BLANK = {"Width": "", "Frames": "", "Steps": "", "FPS": "", "Guidance": ""}


class Site:
    """One server and one tab for all the tests, since starting either takes longer than any of them."""

    def __init__(self, tab, folder):
        self.tab, self.folder, self.server, self.complaints = tab, folder, None, []
        self._seeds = iter(range(100, 1000))
        tab.set_default_timeout(60_000)
        tab.on("pageerror", lambda error: self.complaints.append(error))
        tab.route(lambda url: not url.startswith(self.server.local_url), self._refuse)

    def _refuse(self, route):
        self.complaints.append(route.request.url)
        route.abort()

    def start(self, pipe):
        self.close()
        gallery._read.cache_clear()  # as in a new process
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GRADIO_SERVER_NAME", "127.0.0.2")  # It must not be heeded.
            self.pipe, self.server = pipe, serve(pipe, output_dir=self.folder, compile=False, block=False)
        self.load()

    def load(self):
        self.tab.goto(self.server.local_url)
        self.button("Settings").click()

    def close(self):
        if self.server:
            self.server.close()

    def button(self, name):
        return self.tab.get_by_role("button", name=re.compile(rf"^{name}\W*$"))

    def field(self, label):
        return self.tab.locator("#form").get_by_label(re.compile(rf"^\s*{label}\b")).last

    def submit(self, prompt="a cat runs", button="Generate", **fields):
        """Returns the seed, which no other video has."""
        fields = BLANK | {"Prompt": prompt, "Seed": next(self._seeds)} | fields
        for label, value in fields.items():
            if self.field(label).input_value() != str(value):
                self.field(label).fill(str(value))
        with self.tab.expect_response(lambda response: response.request.method == "POST"):
            self.button(button).click()
        return fields["Seed"]

    def shown(self, seed, side="accelerated"):
        """The record of that video, once the page has opened it and the browser has decoded it."""
        video = self.tab.locator(f"#{side} video[src*='seed{seed}']")
        expect(video).to_have_js_property("videoWidth", 64)
        return read_record(self.folder / self.tab.locator(f"#{side} a").get_attribute("download"))

    def files(self, seed):
        return sorted(path.name.partition(f"seed{seed}")[2] for path in self.folder.glob(f"*seed{seed}*"))


@pytest.fixture(scope="module")
def site(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    layer = "diffusion_model.blocks.0.self_attn.q"
    factors = {f"{layer}.lora_down.weight": torch.ones(1, 64), f"{layer}.lora_up.weight": torch.ones(64, 1)}
    safetensors.torch.save_file(factors, folder / "style.safetensors")
    with ExitStack() as stack:
        tab = stack.enter_context(closing(browser.new_page(viewport=WIDE)))
        made = stack.enter_context(closing(Site(tab, folder / "videos")))
        made.start(tiny.load(loras=[Lora(str(folder / "style.safetensors"), 0.5)]))
        yield made


@pytest.fixture
def tab(site):
    yield site.tab
    assert site.complaints == []


def test_a_video_is_shown_and_saved_with_its_times(site, tab):
    made = site.shown(seed := site.submit("a red dog"))
    assert (made["prompt"], made["seed"], made["preset"]) == ("a red dog", seed, "exact")
    assert made["backend"] != "stock"
    assert site.files(seed) == [".json", ".mp4"]
    expect(tab.locator("#viewer .facts")).to_contain_text(f"seed {seed} · exact ·")
    expect(tab.locator("#viewer figcaption")).to_contain_text(re.compile(r"prompt \d.*steps \d.*decode \d", re.S))
    expect(tab.locator("#viewer pre")).to_contain_text("lightx2v-xpu")
    expect(tab.locator(".card").first.locator("img")).to_have_js_property("naturalWidth", 64)
    expect(tab.locator(".run")).to_have_count(0)


def test_cancel_says_cancelled_and_stops_the_work(site, tab, gate):
    gate.close(after=2)
    seed = site.submit(Steps=1000)
    expect(tab.locator(".run")).to_contain_text("Step 3 of 1000")
    site.button("Cancel").click()
    expect(tab.locator(".run")).to_contain_text("Cancelling")
    gate.open()
    expect(tab.locator(".run")).to_contain_text("Cancelled")
    expect(tab.locator("#output").get_by_role("alert")).to_have_count(0)
    assert (max(gate.steps), site.files(seed)) == (2, [])


def test_cancel_during_the_decode_and_the_next_video_starts(site, tab, gate):
    gate.close(after=2)
    first = site.submit()
    expect(tab.locator(".run")).to_contain_text("Decoding")
    site.button("Cancel").click()
    second = site.submit()
    gate.open()
    site.shown(second)
    assert site.files(first) == []


def test_cancel_after_the_end_changes_nothing(site, tab, gate):
    gate.close(after=1)
    seed = site.submit()
    late = site.button("Cancel").element_handle()
    gate.open()
    site.shown(seed)
    before = tab.locator("#viewer figcaption").inner_text()
    with tab.expect_response("**/cancel"):  # The click was on its way as the run ended.
        late.evaluate("button => { document.body.append(button); button.click(); button.remove(); }")
    assert tab.request.get(f"{site.server.local_url}queue").json()["queue"] == ""
    assert tab.locator("#viewer figcaption").inner_text() == before


def test_requests_queue_in_view_and_each_video_has_its_own_prompt(site, tab, gate):
    gate.close(after=1)
    first, dropped, last = (site.submit(prompt) for prompt in ("a cat", "a red cat", "a dog"))
    expect(tab.locator(".run .prompt")).to_have_text(["a cat", "a red cat", "a dog"])
    site.button("Cancel").nth(1).click()
    expect(tab.locator(".run [role=status]")).to_have_text(["Step 2 of 2", "Cancelled", "Waiting"])
    gate.open()
    assert site.shown(last)["prompt"] == "a dog"
    expect(tab.locator("#viewer h2")).to_have_text("a dog")
    tab.locator(".card").nth(1).click()
    assert site.shown(first)["prompt"] == "a cat"
    expect(tab.locator("#viewer h2")).to_have_text("a cat")
    assert site.files(dropped) == []


def test_a_run_goes_on_through_a_reload(site, tab, gate):
    gate.close(after=2)
    seed = site.submit("a dog runs", Steps=4)
    gate.wait()
    site.load()
    expect(tab.locator(".run")).to_contain_text(re.compile("Step 3 of 4.*a dog runs", re.S))
    expect(tab.get_by_alt_text("Preview")).to_have_js_property("naturalWidth", 8)
    gate.open()
    assert site.shown(seed)["steps"] == 4


@pytest.fixture(scope="module")
def compared(site):
    site.shown(seed := site.submit(button="Compare", Frames=41, FPS=24))
    return seed


@pytest.fixture
def players(site, tab, compared):
    """The two sides, playing. Each notes the frame that it last put on the screen."""
    with tab.expect_response("**/view"):
        tab.locator(f".card[data-open*='seed{compared}']").click()
    tab.wait_for_function("[...document.querySelectorAll('#viewer video')].every(v => !v.paused && !v.shown)")
    tab.evaluate("""() => {
        [window.stock, window.ours] = document.querySelectorAll("#viewer video");
        for (const video of [stock, ours]) {
            const note = (_, frame) => {
                video.shown = frame ? Math.round(frame.mediaTime * 24) + 1 : null;
                video.requestVideoFrameCallback(note);
            };
            note();
        }
    }""")
    tab.locator("#stock").scroll_into_view_if_needed()


def settled(tab):
    """The frame on each side, once both stand still on the one that the counter names."""
    tab.wait_for_function("""[stock, ours].every(video => video.paused && !video.seeking
        && document.querySelector(".counter").textContent.startsWith(`Frame ${video.shown} `))""")
    return tab.evaluate("[stock.shown, ours.shown]")


def test_a_comparison_is_saved_as_a_pair(site, tab, compared, players):
    assert site.shown(compared, "stock")["backend"] == "stock"
    assert site.files(compared) == ["_accelerated.json", "_accelerated.mp4", "_stock.json", "_stock.mp4"]
    expect(tab.locator(".figures dt")).to_have_text(["Stock", "Accelerated", "Speed-up", "PSNR"])
    expect(tab.locator(f".card[data-open*='seed{compared}']")).to_have_count(1)
    assert tab.locator("#stock").bounding_box()["y"] == tab.locator("#accelerated").bounding_box()["y"]


def test_paused_or_stepped_both_sides_show_one_frame(site, tab, players):
    for side in ("stock", "ours") * 8:
        tab.evaluate(f"{side}.play()")
        tab.wait_for_function("!stock.paused && !ours.paused")
        tab.wait_for_timeout(70)
        tab.evaluate(f"{side}.pause()")
        left, right = settled(tab)
        assert left == right
    for side, frame in (("stock", 10), ("ours", 11), ("stock", 10)):
        tab.evaluate(f"{side}.currentTime = {(frame - 0.5) / 24}")
        expect(tab.locator(".counter")).to_have_text(f"Frame {frame} of 41")
        assert settled(tab) == [frame, frame]
    site.button("Next frame").click()
    expect(tab.locator(".counter")).to_have_text("Frame 11 of 41")
    assert settled(tab) == [11, 11]


@pytest.mark.parametrize(("side", "other"), [("stock", "ours"), ("ours", "stock")])
def test_a_pause_of_the_side_that_follows_a_seek_stops_both(tab, players, side, other):
    tab.evaluate(f"""() => new Promise(done => {{
        {side}.addEventListener("seeking", () => done({other}.pause()), {{ once: true }});
        {side}.currentTime = {9.5 / 24};
    }})""")
    assert settled(tab) == [10, 10]


@pytest.mark.parametrize("side", ["stock", "ours"])
def test_a_seek_in_either_side_moves_both_while_they_play(tab, players, side):
    tab.evaluate("stock.playbackRate = 0.0625; stock.currentTime = 0")  # Unaided, it would take 16 s to get there.
    tab.wait_for_function("[stock, ours].every(v => !v.seeking && v.currentTime < 0.5 && v.playbackRate < 1)")
    times = tab.evaluate(f"""async () => {{
        const seeked = [stock, ours].map(video => new Promise(done => video.onseeked = done));
        {side}.currentTime = 1;
        await Promise.all(seeked);
        await new Promise(done => setTimeout(done, 600));
        return [stock, ours].map(video => video.paused ? 0 : video.currentTime);
    }}""")
    assert min(times) >= 1


def test_on_a_phone_progress_errors_and_the_video_come_into_view(site, tab, gate):
    tab.set_viewport_size(NARROW)
    try:
        site.submit(Width=70)
        expect(tab.locator("#output").get_by_role("alert")).to_be_in_viewport(ratio=1)
        gate.close(after=1)
        seed = site.submit()
        count, bar = tab.locator(".run [role=status]"), tab.locator(".run progress")
        expect(count).to_have_text("Step 2 of 2")
        expect(count).to_be_in_viewport(ratio=1)
        expect(bar).to_be_in_viewport(ratio=1)
        assert count.bounding_box()["y"] + count.bounding_box()["height"] <= bar.bounding_box()["y"]
        gate.open()
        site.shown(seed)
        expect(tab.locator("#viewer video")).to_be_in_viewport(ratio=1)
        assert tab.evaluate("document.documentElement.scrollWidth") <= NARROW["width"]
    finally:
        tab.set_viewport_size(WIDE)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"Width": 70}, "Nearest valid: 64 and 80"),
        ({"Guidance": "3,5"}, "ambiguous"),
        ({"Steps": "2 3"}, "Steps must be an integer"),
        ({"Prompt": " "}, "prompt is empty"),
        ({"Seed": "<b>${1 + 1}{{value}}"}, "got '<b>${1 + 1}{{value}}'"),
    ],
)
def test_bad_settings_are_explained(site, tab, changes, message):
    site.submit(**changes)
    expect(tab.locator("#output").get_by_role("alert")).to_contain_text(message)


def test_a_prompt_stays_text(site, tab, gate):
    prompt = """../a <img src=x onerror=alert(1)> "cat" ${1 + 1} {{ 7 * 7 }} #?%"""
    gate.close(after=1)
    seed = site.submit(prompt)
    expect(tab.locator(".run .prompt")).to_have_text(prompt)
    gate.open()
    assert site.shown(seed)["prompt"] == prompt
    expect(tab.locator("#viewer h2")).to_have_text(prompt)
    expect(tab.locator(".card .prompt").first).to_have_text(prompt)


def test_the_gallery_outlives_the_server_and_its_settings_make_the_same_video(site, tab):
    tab.get_by_label("fast", exact=True).check()
    site.button("Parts of the preset").click()
    expect(tab.get_by_label("number input for Tolerance")).to_have_value("0.05")
    tab.get_by_label("number input for Tolerance").fill("0.07")
    tab.get_by_label("number input for style.safetensors").fill("1.5")
    tab.get_by_label("Recipe").click()
    tab.get_by_role("option", name="wan-4step").click()
    expect(site.field("Steps")).to_have_attribute("placeholder", "4")
    made = site.shown(site.submit("a red cat", Seed=(seed := 2**62 + 1), Frames=5))
    chosen = {"preset": "fast", "tolerance": 0.07, "recipe": "wan-4step", "steps": 4}
    assert {name: made[name] for name in chosen} == chosen
    assert made["loras"][0]["weight"] == 1.5
    expect(tab.locator("#viewer .facts")).to_contain_text("fast, adjusted")
    cards = tab.locator(".card").count()

    site.close()
    expect(tab.get_by_text("The server does not answer")).to_be_visible()
    site.start(site.pipe)
    assert site.shown(seed) == made
    expect(tab.locator(".card")).to_have_count(cards)
    site.button("Reuse settings").click()
    expect(tab.locator("#hint")).to_have_text("Settings copied.")
    site.button("Generate").click()
    expect(tab.locator(".card")).to_have_count(cards + 1)
    first, again = (tiny.read_mp4(path)[0] for path in site.folder.glob(f"*seed{seed}*.mp4"))
    assert (first == again).all()
    remade = read_record(max(site.folder.glob(f"*seed{seed}*.mp4"), key=lambda path: path.stat().st_mtime))
    assert {name for name in made if remade[name] != made[name]} <= {"seconds", "report"}


def test_it_stays_on_this_machine_and_with_this_user(site, tab):
    site.shown(site.submit())
    port = site.server.server_port
    assert {each.laddr.ip for each in psutil.Process().net_connections() if each.laddr.port == port} == {"127.0.0.1"}
    assert not site.server.analytics_enabled
    assert tab.request.get(f"{site.server.local_url}queue", headers={"Host": "example.com"}).status == 400
    assert tab.request.get(f"{site.server.local_url}videos/..%2Fstyle.safetensors").status == 404
    assert {stat.S_IMODE(path.stat().st_mode) for path in (site.folder, *site.folder.iterdir())} == {0o700, 0o600}


def test_first_and_last_frames_are_used_kept_and_reused(site, tab):
    def upload(name, colour):
        file = io.BytesIO(b"not a picture")
        if colour:
            Image.new("RGBA", (80, 40), colour).save(file, "PNG")
        given = {"name": f"{colour}.png", "mimeType": "image/png", "buffer": file.getvalue()}
        tab.locator(f"#{name} input[type=file]").set_input_files(given)

    def colours(record):
        return [read_image(record["paths"][name]).getpixel((0, 0)) for name in ("image", "last_image")]

    site.start(diffusers.WanImageToVideoPipeline(**tiny.wan_parts(in_channels=12)))
    small = {"Width": 64, "Frames": 5, "Steps": 2}
    upload("image", None)
    expect(tab.locator("#hint")).to_contain_text("not an image")
    for name, colour in (("image", "red"), ("last_image", "blue")):
        upload(name, colour)
        expect(tab.locator(f"#{name} img")).to_have_js_property("naturalWidth", 80)
    made = site.shown(seed := site.submit(**small))
    assert made["image"]
    assert made["last_image"]
    assert colours(made) == [(255, 0, 0), (0, 0, 255)]
    assert site.files(seed) == [".json", ".mp4", "_first.png", "_last.png"]

    site.load()
    site.button("Reuse settings").click()
    expect(tab.locator("#last_image img")).to_have_js_property("naturalWidth", 80)
    assert site.shown(site.submit(**small))["digests"] == made["digests"]
