"""The page's layout and events. Gradio holds the form; the queue and the gallery are the server's, drawn by page.js."""

from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation import read_image
from lightx2v_xpu.generation.settings import IMAGES
from lightx2v_xpu.ui import views
from lightx2v_xpu.ui.form import INSTANT, Form
from lightx2v_xpu.ui.gallery import Gallery
from lightx2v_xpu.ui.runs import Runs

SCRIPTS = ("player.js", "page.js")
BROWSERS_SHOW = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".gif", ".bmp")
UNREADABLE = "That is not an image that can be read. Use JPEG, PNG, HEIC, WebP or AVIF."


def build(pipe: Any, runs: Runs, gallery: Gallery) -> Any:
    html = partial(gr.HTML, apply_default_css=False, js_on_load=None)
    script = "\n".join(Path(__file__).with_name(name).read_text(encoding="utf-8") for name in SCRIPTS)

    with gr.Blocks(title="lightx2v-xpu", analytics_enabled=False) as page:
        html(f"<header id='header'>{views.header(pipe)}</header>")
        with gr.Row():
            with gr.Column(scale=1, min_width=320, elem_id="form"):
                hint = html(elem_id="hint")
                form = Form(pipe)
            with gr.Column(scale=2, min_width=320, elem_id="output"):
                refusal = html(elem_id="refusal")
                output = html(views.render("output"), js_on_load=script)

        def submit(with_stock: bool, given: dict[Any, Any]) -> tuple[str, str]:
            try:
                runs.submit(form.settings(given), form.acceleration(given), with_stock)
            except UserError as error:
                return _problem(str(error)), ""
            return "", ""

        def reuse(event: gr.EventData) -> dict[Any, Any]:
            if not (entry := gallery.find(event.name)):
                return {hint: _problem("That video is no longer in the folder.")}
            updates, lost = form.fill(entry.record, gallery.folder)
            differences = f" This server does not have its {', '.join(lost)}." if lost else ""
            return updates | {hint: views.render("notice", f"Settings copied.{differences}"), refusal: ""}

        def check(path: str) -> tuple[Any, str]:
            try:
                picture = read_image(path)
            except UserError as error:
                return None, _problem(str(error))
            return gr.skip() if path.lower().endswith(BROWSERS_SHOW) else picture, ""

        for button, with_stock in ((form.generate, False), (form.compare, True)):
            click = button.click(
                partial(submit, with_stock), form.inputs, [refusal, hint], trigger_mode="multiple", **INSTANT
            )
            click.then(None, js="() => { document.dispatchEvent(new Event('lightx2v-submitted')); }")
        output.select(reuse, None, [hint, refusal, *form.inputs], **INSTANT)
        for name in IMAGES:
            image = form.fields[name]
            # Gradio opens the file on its way to any function, and fails there if it is no image at all.
            upload = image.upload(check, image, [image, hint], **INSTANT)
            upload.failure(lambda: (None, _problem(UNREADABLE)), None, [image, hint], **INSTANT)
    return page


def _problem(text: str) -> str:
    return views.render("notice", text, "problem")
