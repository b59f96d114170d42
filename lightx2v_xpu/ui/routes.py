"""What the page's script asks the server for: the queue, the gallery and their files."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from lightx2v_xpu.ui import views
from lightx2v_xpu.ui.gallery import Entry, Gallery
from lightx2v_xpu.ui.progress import animate
from lightx2v_xpu.ui.runs import Runs

# The browser keeps no copy of a prompt or a video, and so shows none that has been deleted.
UNCACHED = {"Cache-Control": "no-store"}


def routes(pipe: Any, runs: Runs, gallery: Gallery) -> list[Route]:
    def entry(request: Request) -> Entry:
        if not (found := gallery.find(request.path_params["name"])):
            raise HTTPException(404)
        return found

    def state(_: Request) -> Response:
        listed = runs.listed  # Read first: a run leaves this list only after its video is the newest.
        content = {
            "header": views.header(pipe),
            "queue": views.render("queue", listed, runs.time_left, runs.previewed),
            "doing": next((run.progress.label for run in listed if run.state == "running"), None),
            "newest": runs.newest,
            "revision": gallery.revision,
        }
        return JSONResponse(content, headers=UNCACHED)

    def cancel(request: Request) -> Response:
        runs.cancel(request.path_params["id"])
        return Response(status_code=204)

    def preview(request: Request) -> Response:
        run = runs.find(request.path_params["id"])
        if run is None or run.preview is None:
            raise HTTPException(404)
        return Response(animate(run.preview, run.settings), headers=UNCACHED, media_type="image/webp")

    def cards(request: Request) -> Response:
        html = views.render("cards", gallery.entries(), request.path_params["count"], gallery.folder)
        return HTMLResponse(html, headers=UNCACHED)

    def viewer(request: Request) -> Response:
        shown = entry(request)
        return HTMLResponse(views.render("viewer", shown, gallery.stock_of(shown)), headers=UNCACHED)

    return [
        Route("/queue", state),
        Route("/queue/{id}/cancel", cancel, methods=["POST"]),
        Route("/queue/{id}/preview", preview),
        Route("/gallery/{count:int}", cards),
        Route("/videos/{name}/view", viewer),
        Route("/videos/{name}/poster", lambda r: Response(entry(r).poster, headers=UNCACHED, media_type="image/jpeg")),
        Route("/videos/{name}", lambda r: FileResponse(entry(r).path, headers=UNCACHED, media_type="video/mp4")),
    ]
