"""The web server: static files, one WebSocket for each open page, and the sessions that outlive those sockets.

The page sends JSON commands. The server sends JSON frames, and the page acknowledges each with "drawn", so that a
slow or hidden page is not flooded.

All sessions share one worker thread. It runs commands in order of arrival, and no two views can import, compile or
change the warning filters concurrently.
"""

import asyncio
import json
import signal
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route, WebSocketRoute
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketDisconnected

from rachel.core.files import to_json
from rachel.errors import RachelError
from rachel.playground.session import MAX_UPLOAD_BYTES, VIEW_CLASSES, Session
from rachel.playground.view import FRAME_SECONDS

if TYPE_CHECKING:
    from rachel.playground.user_game import UserGame

MAX_CONNECTIONS = 64
MAX_SESSIONS = MAX_CONNECTIONS * len(VIEW_CLASSES)
_MAX_UNACKNOWLEDGED_FRAMES = 3
_CONTENT_SECURITY_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"


def listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise RachelError(
            f"Port {port} is in use, or not allowed ({error.strerror}). Choose another with --port."
        ) from error


def serve(listener: socket.socket, user_game: UserGame | None = None) -> None:
    # Uvicorn closes the connections on Ctrl-C, and then raises the signal again. With the default action, that ends
    # the process without joining the worker thread, which may be compiling.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    uvicorn.Server(create_config(listener, user_game)).run([listener])


def create_config(listener: socket.socket, user_game: UserGame | None = None) -> uvicorn.Config:
    handlers = Handlers(user_game)
    routes = [
        WebSocketRoute("/view/{name}", handlers.connect_page),
        Route("/view/{name}/agent", handlers.download_agent),
        Mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True)),
    ]
    app = Starlette(routes=routes, middleware=[Middleware(SameOriginMiddleware, listener.getsockname()[1])])
    return uvicorn.Config(
        app,
        log_level="error",
        lifespan="off",
        ws_max_size=2 * MAX_UPLOAD_BYTES,
        ws_per_message_deflate=False,
        timeout_graceful_shutdown=1,
    )


class SameOriginMiddleware:
    """Reject cross-origin requests and DNS rebinding, and add the content security policy."""

    def __init__(self, app: ASGIApp, port: int) -> None:
        self.app = app
        self.hosts = {f"{name}:{port}".removesuffix(":80") for name in ("127.0.0.1", "localhost")}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host"), headers.get("origin")
        if host not in self.hosts or not (origin == f"http://{host}" or (origin is None and scope["type"] == "http")):
            if scope["type"] == "websocket":
                return await send({"type": "websocket.close", "code": 1008})
            return await PlainTextResponse("The playground answers only its own page.", 403)(scope, receive, send)

        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                policy = {"content-security-policy": _CONTENT_SECURITY_POLICY, "cache-control": "no-cache"}
                MutableHeaders(scope=message).update(policy)
            await send(message)

        await self.app(scope, receive, send_with_policy)


class Handlers:
    """The request handlers, and the state that they share."""

    def __init__(self, user_game: UserGame | None = None) -> None:
        self.user_game = user_game
        self.sessions: dict[tuple[str, str], Session] = {}  # by session ID and view name, least recently used first
        self.connections: set[_Connection] = set()
        self.worker = ThreadPoolExecutor(1, "playground")

    async def run_in_worker[Result](self, function: Callable[[], Result]) -> Result:
        return await asyncio.wrap_future(self.worker.submit(function))

    def acquire_session(self, session_id: str, view_name: str) -> Session:
        """Return the session, creating it if necessary. Past `MAX_SESSIONS`, evict the oldest unconnected one."""
        key = session_id, view_name
        self.sessions[key] = session = self.sessions.pop(key, None) or Session(view_name, self.user_game)
        if len(self.sessions) > MAX_SESSIONS:
            connected = {connection.session for connection in self.connections}
            del self.sessions[next(key for key, other in self.sessions.items() if other not in connected)]
        return session

    async def connect_page(self, websocket: WebSocket) -> None:
        view_name = websocket.path_params["name"]
        if view_name not in VIEW_CLASSES or len(self.connections) >= MAX_CONNECTIONS:
            return await websocket.close(1008)
        session = self.acquire_session(websocket.query_params.get("session") or uuid4().hex, view_name)
        connection = _Connection(self, websocket, session)
        self.connections.add(connection)
        try:
            await websocket.accept()
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(connection.send_frames())
                tasks.create_task(connection.receive_commands())
        except* WebSocketDisconnect, WebSocketDisconnected:
            pass
        finally:
            self.connections.discard(connection)

    async def download_agent(self, request: Request) -> Response:
        session = self.sessions.get((request.query_params.get("session", ""), request.path_params["name"]))
        content = await self.run_in_worker(session.serialize_agent) if session else None
        if content is None:
            return PlainTextResponse("This session has no trained agent.", 404)
        return Response(content, media_type="application/octet-stream")


class _Connection:
    """One page's socket. A duplicated browser tab shares its session with the original, and both show it."""

    def __init__(self, handlers: Handlers, websocket: WebSocket, session: Session) -> None:
        self.handlers, self.websocket, self.session = handlers, websocket, session
        self.wakeup = asyncio.Event()
        self.unacknowledged_frames = 0
        # Only the worker thread uses these.
        self.command_number = 0
        self.sent_revision: int | None = None  # None until the first command
        self.message = ""

    async def receive_commands(self) -> None:
        while (message := await self.websocket.receive())["type"] == "websocket.receive":
            if message.get("text") == "drawn":
                self.unacknowledged_frames -= 1
                if self.unacknowledged_frames == _MAX_UNACKNOWLEDGED_FRAMES - 1:
                    self.wakeup.set()
                continue
            self.handlers.worker.submit(self._execute, message.get("text") or "")
            for connection in self.handlers.connections:
                if connection.session is self.session:
                    connection.wakeup.set()
        raise WebSocketDisconnect

    async def send_frames(self) -> None:
        view_class = await self.handlers.run_in_worker(self.session.get_view_class)
        controls = [control.to_dict() for control in view_class.controls]
        await self.websocket.send_text(to_json({"controls": controls, "maxUploadBytes": MAX_UPLOAD_BYTES}))
        while True:
            deadline = time.monotonic() + FRAME_SECONDS
            self.wakeup.clear()
            if frame := await self.handlers.run_in_worker(self._advance):
                self.unacknowledged_frames += 1
                await self.websocket.send_text(frame)
            is_active = self.session.view is not None and self.session.view.is_active
            with suppress(TimeoutError):
                await asyncio.wait_for(self.wakeup.wait(), deadline - time.monotonic() if is_active else None)

    def _execute(self, text: str) -> None:
        self.sent_revision = -1
        try:
            arguments = json.loads(text)
            name, self.command_number = str(arguments.pop("do")), int(arguments.pop("number"))
        except ValueError, TypeError, KeyError, AttributeError:
            self.message = "The page sent a malformed command. Reload it."
        else:
            self.message = self.session.execute(name, arguments) or self.message

    def _advance(self) -> str | None:
        """Advance the session, and return its frame as JSON if that is new and the page is ready for it."""
        if self.sent_revision is None:
            return None
        if self.sent_revision >= 0 or self.unacknowledged_frames >= _MAX_UNACKNOWLEDGED_FRAMES:
            self.message = self.session.advance() or self.message  # otherwise a command's response comes first
        if self.sent_revision == self.session.revision or self.unacknowledged_frames >= _MAX_UNACKNOWLEDGED_FRAMES:
            return None
        status = {"answered": self.command_number, "message": self.message}
        self.sent_revision, self.message = self.session.revision, ""
        try:
            return json.dumps(self.session.render() | status, allow_nan=False)
        except Exception as error:
            return json.dumps(status | {"message": self.session.format_error(error)})
