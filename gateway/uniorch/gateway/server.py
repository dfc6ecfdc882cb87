"""The gateway as a service: its gRPC port, its filter chain and its status page."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from pathlib import Path

from uniorch.core.host.plugin_loader import Plugins
from uniorch.gateway.chain import Chain
from uniorch.gateway.proxy import Proxy
from uniorch.gateway.routes import SERVICES
from uniorch.gateway.upstream import Upstream
from uniorch.rpc.access import Access
from uniorch.rpc.server import serving
from uniorch.rpc.state import StateFolder
from uniorch.rpc.tasks import in_background
from uniorch.rpc.vitals import Vitals

# With 1,000 calls waiting, gRPC starts to cancel anyone's, agents' heartbeats among them. Rather, a client with too
# many calls queues them on its own side.
_SERVER_OPTIONS = (
    ("grpc.max_concurrent_streams", 1024),
    ("grpc.http.overload_protection", 0),  # It would count calls that have ended, until Python frees them.
    ("grpc.server.max_pending_requests", 50_000),
    ("grpc.server.max_pending_requests_hard_limit", 50_000),
    ("grpc.enable_channelz", 0),
)

log = logging.getLogger(__name__)


@asynccontextmanager
async def serve_gateway(
    state: StateFolder, listen: str, plugins: Plugins, config: Path | None = None, page: str | None = None
) -> AsyncIterator[str]:
    """Runs the gateway. ``config`` is the filters' file, and ``page`` the status page's address, if it is wanted."""
    async with AsyncExitStack() as stack:
        stack.enter_context(state.exclusive("gateway"))
        chain, vitals = Chain(plugins, state.path, config), Vitals(state.path)
        proxy = Proxy(Access(state, door=True), chain, await stack.enter_async_context(aclosing(Upstream(state))))
        await stack.enter_async_context(in_background(vitals.keep_running("the watch over the filters", chain.follow)))
        address = await stack.enter_async_context(
            serving(
                listen,
                state,
                SERVICES,
                proxy.register,
                vitals=vitals,
                check=proxy.access.check,
                refused=proxy.refused,
                options=_SERVER_OPTIONS,
            )
        )
        if page:
            from uniorch.gateway.page.server import serve_page

            url = await stack.enter_async_context(serve_page(state, page, proxy, vitals))
            stack.enter_context(state.announced("page", url))
            log.info("the status page is at %s", url)
        stack.enter_context(state.announced("gateway", address))
        yield address
