"""The routes. Each is a plain function, which Starlette runs on a thread, off its event loop."""

import json
import time
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response, StreamingResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from runward._dashboard import listing, logs, pages, prometheus
from runward._dashboard.comparison import comparison_plots, picked
from runward._dashboard.guard import Guard, signed
from runward._dashboard.plots import plots_of
from runward._dashboard.query import Query
from runward._dashboard.rendering import render
from runward._dashboard.steering import COMMANDS, Steering, verbs_for
from runward._dashboard.storage import Storage
from runward._model.errors import RunNotFoundError, RunwardError, UsageError
from runward._present.export.document import export
from runward._store.snapshot import Snapshot


def create_app(storage: Storage, token: str, metrics_token: str | None = None) -> Starlette:
    steering, sign = Steering(), partial(signed, token)

    def open_run(request: Request) -> Snapshot:
        return storage.open(request.path_params["name"])

    def list_page(request: Request) -> Response:
        query = Query.parse(request.query_params)
        context = pages.list_page(storage, query)
        return HTMLResponse(render("runs.html", query=query, **context))

    def run_page(request: Request) -> Response:
        snapshot, query = open_run(request), Query.parse(request.query_params)
        context = pages.run_page(storage, steering, snapshot, query)
        template = f"{snapshot.kind}.html" if snapshot.kind in ("sweep", "map") else "run.html"
        return HTMLResponse(render(template, query=query, signed=sign, **context))

    def compare_page(request: Request) -> Response:
        query = Query.parse(request.query_params)
        return HTMLResponse(render("compare.html", query=query, runs=picked(storage, query)))

    def runs(request: Request) -> Response:
        query = Query.parse(request.query_params)
        chosen = listing.select(storage.listings(), query, time.time())
        return _json([listing.as_json(group, run) for group, run in chosen])

    def run(request: Request) -> Response:
        return _json(export(open_run(request)))

    def plots(request: Request) -> Response:
        plots = plots_of(storage, open_run(request), Query.parse(request.query_params))
        return Response(msgspec.json.encode(plots), media_type="application/json")

    def compare_plots(request: Request) -> Response:
        plots = comparison_plots(storage, Query.parse(request.query_params))
        return Response(msgspec.json.encode(plots), media_type="application/json")

    def log(request: Request) -> Response:
        folder = open_run(request).folder
        found = logs.logs_in(storage, folder)
        name = Query.parse(request.query_params).log
        if name not in found:
            raise HTTPException(404, f"the run has no log {name!r}")
        saved_as = quote(f"{folder.name}-{name}".replace("/", "-"), errors="replace")
        headers = {"Content-Disposition": f"attachment; filename*=utf-8''{saved_as}"}
        return StreamingResponse(logs.whole(found[name]), headers=headers, media_type="text/plain")

    def steer(request: Request) -> Response:
        snapshot, verb = open_run(request), request.path_params["verb"]
        if verb not in COMMANDS:
            raise HTTPException(404, f"{verb!r} is none of {', '.join(COMMANDS)}")
        if verb not in verbs_for(snapshot):
            raise HTTPException(
                409, f"can't {verb} {snapshot.folder.name}: it is {snapshot.status}"
            )
        steering.start(snapshot, verb)
        return _json({"accepted": verb}, 202)

    def metrics(request: Request) -> Response:
        return Response(prometheus.exposition(storage), media_type=prometheus.CONTENT_TYPE)

    return Starlette(
        routes=[
            Route("/", list_page),
            Route("/runs/{name:path}", run_page),
            Route("/compare", compare_page),
            Route("/api/compare/plots", compare_plots),
            Route("/api/runs", runs),
            Route("/api/runs/{name:path}/plots", plots),
            Route("/api/runs/{name:path}/log", log),
            Route("/api/runs/{name:path}/{verb}", steer, methods=["POST"]),
            Route("/api/runs/{name:path}", run),
            Route("/metrics", metrics),
            Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
        ],
        middleware=[Middleware(Guard, token=token, metrics_token=metrics_token)],
        exception_handlers=dict.fromkeys((RunwardError, OSError, HTTPException), _explain),
    )


def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, UsageError):
        status, message = 404 if isinstance(error, RunNotFoundError) else 400, str(error)
    else:
        status, message = 500, str(error)
    if request.url.path.startswith("/api/"):
        return _json({"error": message}, status)
    return HTMLResponse(render("error.html", status=status, message=message), status)


def _json(value: Any, status: int = 200) -> Response:
    return Response(json.dumps(value), status, media_type="application/json")
