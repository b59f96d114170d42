"""Starting and stopping the server, and keeping it and its files to this user's machine."""

import os
import signal
import tempfile
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

import gradio as gr
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

import lightx2v_xpu
from lightx2v_xpu.ui.gallery import Gallery
from lightx2v_xpu.ui.page import build
from lightx2v_xpu.ui.routes import routes
from lightx2v_xpu.ui.runs import Runs

HOST = "127.0.0.1"
MAX_UPLOAD = "50mb"
ENDINGS = ("SIGTERM", "SIGHUP", "SIGBREAK")


def serve(
    pipe: Any, *, port: int | None = None, output_dir: str | Path = "videos", block: bool = True, **acceleration: Any
) -> Any:
    """Serve the page for `pipe` to this machine alone. Without `block`, return the running `gradio.Blocks`.

    Videos are kept in `output_dir`. The other keywords are `enable_xpu_acceleration`'s, and the page starts with them.
    """
    lightx2v_xpu.enable_xpu_acceleration(pipe, **acceleration)
    gallery = Gallery(output_dir)
    with ExitStack() as stack:
        if block:
            stack.enter_context(_ending_as_by_ctrl_c())
        running = stack.enter_context(ExitStack())
        running.enter_context(_private_uploads())
        runs = Runs(pipe, gallery)
        running.callback(runs.close)

        @asynccontextmanager
        async def lifespan(_: Any) -> AsyncIterator[None]:
            yield
            running.close()

        page = build(pipe, runs, gallery)
        # A site whose name has been pointed at 127.0.0.1 could otherwise read the gallery.
        hosts = Middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"])
        _launch(page, port, {"routes": routes(pipe, runs, gallery), "middleware": [hosts], "lifespan": lifespan})
        print(f"Open {page.local_url} in a browser. Videos go to {gallery.folder}. Ctrl-C stops.", flush=True)
        if block:
            page.block_thread()
        else:
            stack.pop_all()
    return page


def _launch(page: Any, port: int | None, app: dict[str, Any]) -> None:
    # Fonts that are on the machine already: Gradio's default ones come from the internet.
    fonts = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "monospace"]}
    theme = gr.themes.Base(primary_hue="blue", neutral_hue="slate", radius_size="lg", **fonts)
    theme.set(
        block_radius="*radius_lg",
        block_info_text_color="*neutral_500",
        block_title_text_color="*neutral_700",
        body_text_color_subdued="*neutral_500",
        input_placeholder_color="*neutral_500",
        input_placeholder_color_dark="*neutral_400",
        button_primary_background_fill="*primary_600",
        button_primary_background_fill_hover="*primary_700",
    )
    # Each of the switches is named, because an environment variable would otherwise decide it.
    page.launch(
        server_name=HOST,
        server_port=port,
        share=False,
        ssr_mode=False,
        mcp_server=False,
        enable_monitoring=False,
        run_history=False,
        max_file_size=MAX_UPLOAD,
        footer_links=[],
        theme=theme,
        css_paths=Path(__file__).with_name("page.css"),
        app_kwargs=app,
        quiet=True,
        prevent_thread_lock=True,
    )


@contextmanager
def _private_uploads() -> Iterator[None]:
    """Gradio's own folder is readable by everyone, and is never emptied."""
    with tempfile.TemporaryDirectory(prefix="lightx2v-xpu-", ignore_cleanup_errors=True) as folder:
        before = os.environ.get("GRADIO_TEMP_DIR", "")
        os.environ["GRADIO_TEMP_DIR"] = folder
        try:
            yield
        finally:
            os.environ["GRADIO_TEMP_DIR"] = before


@contextmanager
def _ending_as_by_ctrl_c() -> Iterator[None]:
    """So that `kill`, or closing the terminal, cleans up too. A signal that is ignored, as under nohup, stays so."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in signal.Signals:
                if number.name in ENDINGS and signal.getsignal(number) == signal.SIG_DFL:
                    stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield
