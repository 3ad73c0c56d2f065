"""The review page over HTTP, for one reader on this machine."""

from __future__ import annotations

import logging
import secrets
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from flask import Blueprint, Flask, Response, abort, request, send_from_directory

from data_prep.errors import InputError
from data_prep.geometry import Point, as_point
from nodule_cad import options
from nodule_cad.clinical.wishes import Wish
from nodule_cad.tools.desk import Desk
from nodule_cad.tools.ports import HOST, is_from_this_machine, refuse_taken
from nodule_cad.tools.review.graceful_server import GracefulServer
from nodule_cad.tools.review.session import Outdated, Session
from nodule_cad.tools.review.slices import WINDOWS_HU
from nodule_cad.writers.pictures import PLANES

_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_FARTHEST_MM = 1e5


def serve(output: Path, port: int, device: str | None) -> None:
    refuse_taken(port)
    token = secrets.token_urlsafe(24)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # Its list of requests would show the token.
    desk = Desk(output, device)
    with suppress(InputError), desk.locked(timeout_seconds=0):  # A run that holds the lock writes the tables.
        desk.finish_interrupted_saves()
    session = Session(desk)
    server = GracefulServer(HOST, port, make_app(session, token))
    with server.handle_stop_signals(), closing(session):
        print(f"Open http://{HOST}:{server.port}/{token}/ and keep the link to yourself. Ctrl+C ends it.", flush=True)
        server.serve_forever()
        server.wait_for_requests()


def make_app(session: Session, token: str) -> Flask:
    """The token starts every path. A cookie would also go to every other server on this machine."""
    app = Flask(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = 1 << 16
    app.register_blueprint(_routes(session), url_prefix=f"/{token}")

    @app.before_request
    def admit() -> None:
        is_ours = is_from_this_machine(request.headers.get("Host"), request.origin, request.environ["SERVER_PORT"])
        if not (is_ours and secrets.compare_digest(request.path.split("/")[1].encode(), token.encode())):
            abort(403, "Open the link that 'nodule-cad review' printed. It changes with each start.")

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    @app.errorhandler(InputError)
    def refuse(error: InputError) -> Response:
        return Response(str(error), 409 if isinstance(error, Outdated) else 400, mimetype="text/plain")

    return app


def _routes(session: Session) -> Blueprint:
    routes = Blueprint("review", __name__)

    @routes.get("/")
    @routes.get("/index.html")
    def index() -> str:
        return session.index()

    @routes.get("/<scan_id>/review")
    def page(scan_id: str) -> str:
        return session.page(scan_id)

    @routes.get("/<scan_id>/report.html")
    def report(scan_id: str) -> Response:
        return send_from_directory(session.desk.output.absolute(), f"{scan_id}/report.html")

    @routes.get("/<scan_id>/state")
    def state(scan_id: str) -> dict[str, Any]:
        return session.state(scan_id)

    @routes.get("/<scan_id>/slice")
    def one_slice(scan_id: str) -> dict[str, Any]:
        asked = request.args
        plane, window = (
            options.one_of("plane", asked["plane"], PLANES),
            options.one_of("window", asked["window"], WINDOWS_HU),
        )
        flags = {name: options.flag(name, asked[name]) for name in ("slab", "prior")}
        return session.slice(scan_id, plane, _point(asked["at"].split(",")), window, **flags)

    @routes.get("/<scan_id>/mip-position")
    def get_mip_position(scan_id: str) -> list[float]:
        plane = options.one_of("plane", request.args["plane"], PLANES)
        return list(session.find_mip_position(scan_id, plane, _point(request.args["at"].split(","))))

    @routes.post("/<scan_id>/corrections")
    def correct(scan_id: str) -> dict[str, Any]:
        asked = request.get_json()
        try:
            place, changes = asked.get("place") and _point(asked["place"]), dict(asked.get("changes", {}))
            wish, version = Wish(asked["action"], place, changes, asked.get("suggestion")), asked["version"]
        except (AttributeError, KeyError, TypeError, ValueError):
            abort(400)
        return session.correct(scan_id, wish, version)

    return routes


def _point(values: Iterable[object]) -> Point:
    numbers = [options.number("a coordinate", value, -_FARTHEST_MM, _FARTHEST_MM) for value in values]
    if len(numbers) != 3:
        raise InputError("A place needs three coordinates.")
    return as_point(numbers)
