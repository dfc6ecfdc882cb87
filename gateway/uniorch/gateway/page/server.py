"""Serves the status page, its data and the metrics over HTTP."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from aiohttp import web

from uniorch.core import errors
from uniorch.gateway.page import logs, metrics, views
from uniorch.gateway.page.reader import Reader
from uniorch.gateway.page.sessions import SESSION_SECONDS, Sessions
from uniorch.gateway.proxy import Proxy
from uniorch.rpc.channels import join_address, split_address
from uniorch.rpc.server import required_identity
from uniorch.rpc.state import StateFolder
from uniorch.rpc.vitals import Vitals

_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_HEADERS = {
    # With trusted types, the browser refuses to parse any string as markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
    "Server": "uniorch",
}
_STATUSES = {
    errors.AuthenticationError: 401,
    errors.PermissionDeniedError: 403,
    errors.NotFoundError: 404,
    errors.InputError: 400,
    errors.LimitError: 429,
    errors.UniOrchError: 503,
}

# aiohttp's reports of malformed requests quote their headers, tokens included.
_SILENT = logging.Logger(__name__, logging.CRITICAL + 1)

log = logging.getLogger(__name__)


class Page:
    def __init__(self, proxy: Proxy, vitals: Vitals) -> None:
        self._proxy, self._vitals, self._sessions = proxy, vitals, Sessions()

    def application(self) -> web.Application:
        application = web.Application(middlewares=[_explain])
        application.on_response_prepare.append(_add_headers)
        for file in (each for each in _STATIC.iterdir() if each.suffix in _TYPES):
            path = "/" if file.name == "index.html" else f"/{file.name}"
            application.router.add_get(path, partial(_send_file, file.read_bytes(), _TYPES[file.suffix]))
        application.add_routes(
            [
                web.get("/api/session", self._who),
                web.post("/api/session", self._sign_in),
                web.delete("/api/session", self._sign_out),
                *(web.get(f"/api/{name}", partial(self._view, name)) for name in ("nodes", "links", "jobs")),
                web.get("/api/job", self._job),
                web.get("/api/log", self._log),
                web.get("/api/whole-log", self._whole_log),
                web.get("/api/health", self._health),
                web.get("/metrics", self._metrics),
            ]
        )
        return application

    def _reader(self, request: web.Request) -> Reader:
        session = request.cookies.get(_cookie(request), "")
        authorization = request.headers.get("Authorization") or self._sessions.authorization(session)
        return Reader(self._proxy, authorization, request.remote or "")

    async def _who(self, request: web.Request) -> web.Response:
        caller = self._reader(request).caller()
        problem = self._proxy.chain.problem if caller.is_admin else ""
        return await _json({"user": caller.user, "team": caller.team, "role": caller.role, "config_problem": problem})

    async def _sign_in(self, request: web.Request) -> web.Response:
        """The token comes in a header, which no other site's page can make a browser send."""
        if not request.headers.get("Authorization"):
            raise errors.AuthenticationError("send the token as 'Authorization: Bearer <token>'")
        response = await self._who(request)
        session = self._sessions.open(request.headers["Authorization"])
        response.set_cookie(
            _cookie(request), session, max_age=SESSION_SECONDS, httponly=True, samesite="Strict", secure=request.secure
        )
        return response

    async def _sign_out(self, request: web.Request) -> web.Response:
        self._sessions.close(request.cookies.get(_cookie(request), ""))
        response = await _json({})
        response.del_cookie(_cookie(request))
        return response

    async def _view(self, name: str, request: web.Request) -> web.Response:
        return await _json(await getattr(views, name)(self._reader(request)))

    async def _job(self, request: web.Request) -> web.Response:
        return await _json(await views.job(self._reader(request), request.query.get("id", "")))

    async def _log(self, request: web.Request) -> web.Response:
        after = request.query.get("after", "0")
        if not (after.isascii() and after.isdigit()) or len(after) > 18:
            raise errors.InputError("after: should be a number from the previous answer")
        return await _json(await logs.newest(self._reader(request), request.query.get("id", ""), int(after)))

    async def _whole_log(self, request: web.Request) -> web.StreamResponse:
        reader, job_id = self._reader(request), request.query.get("id", "")
        await reader.get("GetJob", job_id=job_id)  # While an error can still be the answer.
        await (response := web.StreamResponse(headers={"Content-Type": "text/plain; charset=utf-8"})).prepare(request)
        async with aclosing(logs.whole(reader, job_id)) as parts:
            async for text in parts:
                await response.write(text.encode())
        return response

    async def _health(self, request: web.Request) -> web.Response:
        reader = self._reader(request)
        problems = [each.text for each in (await reader.get("GetHealth")).problems]
        own = [each.text for each in self._vitals.problems() if each.kind != "disk"]  # That is the head's too.
        if reader.caller().is_admin:
            problems += [f"in the gateway, {text}" for text in own]
        elif own:
            problems.append("a background task of the gateway has failed, and was started again")
        return await _json({"problems": problems})

    async def _metrics(self, request: web.Request) -> web.Response:
        body = await metrics.exposition(self._proxy, self._vitals, self._reader(request))
        return _compressed(body, "text/plain; version=0.0.4; charset=utf-8")


def _cookie(request: web.Request) -> str:
    """Browsers share cookies between a host's ports, where another fleet's page may be."""
    return f"uniorch-{request.get_extra_info('sockname', ('', 0))[1]}"


async def _json(view: dict[str, Any]) -> web.Response:
    text = await asyncio.to_thread(json.dumps, view, separators=(",", ":"))
    return _compressed(text.encode(), "application/json")


def _compressed(body: bytes, content_type: str) -> web.Response:
    response = web.Response(body=body, headers={"Content-Type": content_type}, zlib_executor_size=1 << 16)
    if len(body) > 1 << 14:
        response.enable_compression()
    return response


async def _send_file(body: bytes, content_type: str, request: web.Request) -> web.Response:
    return web.Response(body=body, content_type=content_type, charset="utf-8")


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


@web.middleware
async def _explain(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        if request.body_exists:
            return web.json_response({"error": "no request to the status page has a body"}, status=413)
        return await handler(request)
    except errors.UniOrchError as error:
        status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
        headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
        return web.json_response({"error": str(error)}, status=status, headers=headers)
    except web.HTTPException:
        raise
    except Exception:
        log.exception("the status page failed at %s", request.path)
        raise


@asynccontextmanager
async def serve_page(state: StateFolder, listen: str, proxy: Proxy, vitals: Vitals) -> AsyncIterator[str]:
    """Yields the page's URL."""
    host, port = split_address(listen)
    host = "127.0.0.1" if host == "localhost" else host
    tls = _tls(state) if required_identity(state, listen) else None
    runner = web.AppRunner(
        Page(proxy, vitals).application(),
        access_log=None,
        logger=_SILENT,
        handler_cancellation=True,
        keepalive_timeout=75,
        shutdown_timeout=0.5,
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, ssl_context=tls).start()
        except OSError as error:
            problem = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error.strerror or error)
            raise errors.UniOrchError(
                f"cannot listen on {listen}: {problem.lower()}; choose another with --page"
            ) from None
        yield f"{'https' if tls else 'http'}://{join_address(host, runner.addresses[0][1])}/"
    finally:
        await runner.cleanup()


def _tls(state: StateFolder) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(state.tls / "server.pem", state.tls / "server-key.pem")
    except OSError:
        raise errors.InputError(f"{state.tls}: its certificate or key is unusable; run 'uniorch certs'") from None
    return context
