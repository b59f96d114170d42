"""The layout of the page, its events, and the server."""

import random
from pathlib import Path
from typing import Any

import gradio as gr

from lightx2v_xpu import assets, families
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation import Settings, read_image
from lightx2v_xpu.generation.pipeline import origin_of
from lightx2v_xpu.placement.place import placement_of
from lightx2v_xpu.ui import markup
from lightx2v_xpu.ui.jobs import Cancelled, Jobs

HOST = "127.0.0.1"
STATIC = Path(__file__).parent
MAX_QUEUED = 16
MAX_UPLOAD = "50mb"
DAY = 24 * 3600
EXAMPLES = (
    "A red fox trots through fresh snow at dawn, the camera tracking low beside it",
    "Waves roll over black volcanic sand, seen from above in slow motion",
    "A paper boat drifts down a rainy street at night, neon signs reflected in the water",
)
WELCOME = "Generate makes one video. Compare makes it twice, stock and accelerated, and times both."


def serve(
    pipe: Any, *, port: int | None = None, tolerance: float = 0.0, backend: str | None = None, block: bool = True
) -> Any:
    """Serve the page for `pipe` to this machine alone. Without `block`, return the running `gradio.Blocks`."""
    page = _build(pipe, Jobs(pipe, backend), tolerance)
    # Fonts that are on the machine already: Gradio's default ones come from the internet.
    theme = gr.themes.Base(primary_hue="blue", neutral_hue="slate", font=["system-ui"], font_mono=["monospace"])
    theme.set(block_info_text_color="*neutral_500", block_title_text_color="*neutral_700")
    # Each of the switches is named, because an environment variable would otherwise decide it.
    page.queue(max_size=MAX_QUEUED).launch(
        server_name=HOST,
        server_port=port,
        share=False,
        ssr_mode=False,
        mcp_server=False,
        enable_monitoring=False,
        max_file_size=MAX_UPLOAD,
        footer_links=[],
        theme=theme,
        css_paths=STATIC / "page.css",
        head_paths=STATIC / "head.html",
        quiet=True,
        prevent_thread_lock=True,
    )
    print(f"Open {page.local_url} in a browser. Ctrl-C stops the server.", flush=True)
    if block:
        page.block_thread()
    return page


def _build(pipe: Any, jobs: Jobs, start_tolerance: float) -> Any:
    placement, bundled = placement_of(pipe), families.is_bundled(pipe)
    examples = assets.EXAMPLES[: len(EXAMPLES)] if bundled else EXAMPLES
    model = "small demonstration model" if bundled else origin_of(pipe)["model"]

    with gr.Blocks(title="lightx2v-xpu", analytics_enabled=False, delete_cache=(DAY, DAY)) as page:
        gr.HTML(markup.header(model, placement.summary if placement else ""), padding=False)
        with gr.Row():
            with gr.Column(scale=2, min_width=340):
                prompt = gr.Textbox(examples[0], label="Prompt", lines=2, info=_vocabulary() if bundled else None)
                image = gr.Image(
                    label="First frame",
                    type="filepath",
                    image_mode=None,
                    sources=["upload", "clipboard"],
                    height=200,
                    visible=families.takes_image(pipe),
                )
                tolerance = gr.Slider(
                    0,
                    max(0.2, start_tolerance),
                    start_tolerance,
                    step=0.01,
                    label="Tolerance",
                    info="Relative error allowed in each attention call. 0 is exact; more is faster.",
                )
                with gr.Row():
                    make = gr.Button("Generate", variant="primary", min_width=90)
                    both = gr.Button("Compare", min_width=90)
                    stop = gr.Button("Cancel", min_width=90)
                with gr.Accordion("Settings", open=False):
                    fields = _settings(pipe)
            with gr.Column(scale=4, min_width=340):
                status = gr.HTML(markup.notice(WELCOME), elem_id="status", padding=False)
                with gr.Row():
                    playing: dict[str, Any] = {"autoplay": True, "loop": True, "interactive": False}
                    stock = gr.Video(label="Stock", elem_id="stock", visible=False, **playing)
                    ours = gr.Video(label="Accelerated", elem_id="accelerated", **playing)
                with gr.Row(elem_id="examples"):
                    for example in examples:
                        button = gr.Button(example, size="md", min_width=200)
                        button.click(lambda text: text, button, prompt, queue=False, show_progress="hidden")
                with gr.Accordion("What served the attention calls", open=False):
                    report = gr.Textbox(show_label=False, container=False, max_lines=30, elem_id="report")

        def start(button: Any, with_stock: bool) -> Any:
            def run(given: dict[Any, Any], request: gr.Request, progress: Any = gr.Progress()) -> Any:  # noqa: B008
                def show(stage: str, done: int, total: int) -> None:
                    progress((done, total), desc=stage if done < total else f"{stage}: decoding")

                try:
                    chosen = {name: given[field] for name, field in fields.items() if given[field] not in (None, "")}
                    chosen |= {side: chosen.get(side) or None for side in ("width", "height")}
                    first_frame = read_image(given[image]) if given[image] else None
                    settings = Settings(given[prompt], image=first_frame, **chosen)
                    done = jobs.run(request.session_hash, settings, given[tolerance], with_stock, show)
                except UserError as error:
                    return {status: markup.notice(str(error), "problem")}
                except Cancelled:
                    return gr.skip()
                return {
                    status: markup.figures(done),
                    ours: done.file,
                    stock: gr.Video(done.stock_file, visible=with_stock),
                    report: done.report,
                }

            event = button.click(
                run,
                {prompt, image, tolerance, *fields.values()},
                [status, stock, ours, report],
                show_progress_on=status,
                concurrency_id="pipeline",
                concurrency_limit=1,
                api_visibility="private",
            )
            event.failure(lambda: markup.notice("That failed. The terminal has the details.", "problem"), None, status)
            return event

        def cancel(request: gr.Request) -> str:
            jobs.cancel(request.session_hash)
            return markup.notice("Cancelled.")

        def leave(request: gr.Request) -> None:
            jobs.cancel(request.session_hash)

        stop.click(cancel, None, status, cancels=[start(make, False), start(both, True)], queue=False)
        page.unload(leave)
        # Gradio opens the file on its way to any function, so one that does nothing finds an unreadable image.
        unreadable = markup.notice("That is not an image that can be read. Use JPEG, PNG, WebP or AVIF.", "problem")
        image.upload(lambda _: None, image).failure(lambda: (None, unreadable), None, [image, status])
    return page


def _settings(pipe: Any) -> dict[str, Any]:
    """A field for each of `Settings`' options. An empty one takes the model's default."""
    own, token = families.defaults(pipe), families.geometry(pipe)
    if families.takes_image(pipe):
        own |= {"width": 0, "height": 0}
        gr.Markdown("A width or height of 0 follows the image, or else the model's default.")

    def number(name: str, label: str, step: float, whole: bool = True) -> Any:
        return gr.Number(own.get(name), label=label, step=step, precision=0 if whole else None, min_width=90)

    fields = {}
    with gr.Row():
        fields["width"] = number("width", "Width", token.side)
        fields["height"] = number("height", "Height", token.side)
        fields["frames"] = number("frames", "Frames", token.frames)
    with gr.Row():
        fields["steps"] = number("steps", "Steps", 1)
        fields["guidance"] = number("guidance", "Guidance", 0.5, whole=False)
        fields["fps"] = number("fps", "FPS", 1, whole=False)
    with gr.Row(elem_id="seed"):
        fields["seed"] = gr.Number(0, label="Seed", precision=0, min_width=90, scale=2)
        gr.Button("New seed", min_width=90).click(lambda: random.randrange(10**6), None, fields["seed"], queue=False)
    fields["negative_prompt"] = gr.Textbox(label="Negative prompt", info="Used when guidance is above 1.")
    return fields


def _vocabulary() -> str:
    kinds = {"Colours": assets.COLOURS, "Shapes": assets.SHAPES, "Moving": assets.DIRECTIONS, "Over": assets.PLACES}
    return "\n".join(f"**{kind}:** {', '.join(words)}" for kind, words in kinds.items())
