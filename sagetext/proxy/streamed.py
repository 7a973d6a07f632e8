"""The streaming function's side of Lambda Web Adapter, which turns each event into HTTP."""

import json
import re
from collections.abc import Sequence
from urllib.parse import unquote

from sagetext.contract.routes import Route
from sagetext.proxy.core import Proxy
from sagetext.proxy.messages import Reply, Request
from sagetext.proxy.web import HttpRequest

CONTEXT_HEADER = "x-amzn-request-context"


def handle_http(proxy: Proxy, request: HttpRequest) -> Reply:
    if CONTEXT_HEADER not in request.headers:
        # A request with no event behind it is the adapter's readiness check.
        return Reply.of_json({"status": "ready"})
    context = json.loads(request.headers[CONTEXT_HEADER])
    # On the gateway's own host, the context's path starts with the stage and the event's does not.
    custom_domain = unquote(context.get("path") or "") == request.path
    path = _without_base_path(request.path, proxy.routes) if custom_domain else request.path
    return proxy.handle(
        Request.from_gateway(request.method, path, request.headers, request.body, context)
    )


def _without_base_path(path: str, routes: Sequence[Route]) -> str:
    """The longest ending of `path` that is a route.

    The adapter passes on the event's `path`, which holds a custom domain's base path, and drops
    its `pathParameters`, which would tell where the base path ends.
    """
    endings = (path[slash.start() :] for slash in re.finditer("/(?=.)", path))
    known = (end for end in endings if any(r.parameters(end) is not None for r in routes))
    return next(known, path)
