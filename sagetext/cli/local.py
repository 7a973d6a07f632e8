"""`sagetext local`."""

import contextlib
import functools
import json
import os
import re
import shlex
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from sagetext.catalog.backends import capabilities
from sagetext.cli.options import Context, Json, Model, Port, Precision, read_settings
from sagetext.cli.signals import stop_on_signals, unwind_on_signals
from sagetext.cli.terminal import say
from sagetext.contract.attributes import MAIN_MODEL
from sagetext.contract.deadlines import BUFFERED_GATEWAY_LIMIT
from sagetext.contract.errors import SagetextError
from sagetext.contract.logs import FORMAT_VARIABLE
from sagetext.contract.routes import first_path
from sagetext.contract.tasks import RERANK, TASKS
from sagetext.contract.variables import ProxyVariable
from sagetext.lifecycle.names import DEFAULT_KEY

if TYPE_CHECKING:
    from sagetext.settings import Settings


def local(
    port: Port = 8000,
    model: Model = None,
    precision: Precision = None,
    api_key: Annotated[
        list[str] | None,
        typer.Option(metavar="[NAME=]VALUE", help="Require a key of callers. Repeat it for more."),
    ] = None,
    server: Annotated[
        str | None,
        typer.Option(metavar="URL", help="With the vllm backend, the vLLM that you run yourself."),
    ] = None,
    as_json: Json = False,
    context: Context = None,
) -> None:
    """Serve the stage URL on this machine, through the real Lambda code. Needs no AWS account.

    The first line on stdout is the URL, and comes once the model is ready. Each request is logged
    on stderr. Set SAGETEXT_LOG_FORMAT=json for the lines that CloudWatch would get.

    Example: sagetext local --port 8000 -c streaming=true
    """
    from sagetext.cli.model_setup import prepare_for_serving
    from sagetext.local.captures import FolderStore
    from sagetext.local.stack import LocalModel, LocalStack, stack_options
    from sagetext.local.supervisor import SupervisedServer, watch_all
    from sagetext.local.tokens import verifier_for

    settings = read_settings(context, model=model, precision=precision).with_current_adapters()
    api_keys = _keys_by_name(api_key or [])
    vllm = None
    if server is not None:
        from sagetext.cli.local_vllm import UsersVllm

        vllm = UsersVllm(server, settings, port)
    elif not capabilities(settings.backend).own_server:
        own = " Add --server to use a vLLM of your own." if settings.backend == "vllm" else ""
        say(f"Here, our own server stands in for the backend {settings.backend}.{own}")
    _check(settings)
    os.environ.setdefault(FORMAT_VARIABLE, "text")
    # Made first, so that a port in use is reported before a long download.
    servers: dict[str, SupervisedServer] = {}
    further = {
        own.names.model: LocalModel(
            functools.partial(lambda name: servers[name].url, own.names.model),
            settings.models[own.names.model].traffic,
            own.task,
            bool(own.handler),
        )
        for own in settings.each_model()[1:]
    }
    captures = FolderStore(settings.folder) if settings.capture else None
    stack = LocalStack(
        lambda: servers[MAIN_MODEL].url,
        models=further,
        port=port,
        name=settings.name,
        task=settings.task,
        timeout=round(settings.timeout.total_seconds()),
        streaming=settings.streams,
        api_key=api_keys,
        bearer=settings.auth == "bearer",
        resource=settings.resource,
        stage=settings.stage,
        cors_origins=settings.cors_origins,
        environment={
            ProxyVariable.ENDPOINT_STREAMS: json.dumps(settings.hosting.streams),
            ProxyVariable.CAPTURE: str(settings.capture),
            **(vllm.proxy_variables if vllm else {}),
        },
        tokens=verifier_for(settings, api_keys, say),
        captures=captures,
        **stack_options(settings, api_keys),
    )
    if captures:
        captures.expire(settings.capture_retention_days)
        say(f"Capturing {settings.capture:g}% of the requests in {captures}.")
    with unwind_on_signals():
        ours = settings.each_model()[1 if vllm else 0 :]
        environments = {m.names.model: prepare_for_serving(m, with_guests=True) for m in ours}
        if vllm:
            vllm.read_model()

    stopping = stop_on_signals()
    with contextlib.ExitStack() as running:
        if vllm:
            stack.runtime.routes_for_vllm = True
            servers[MAIN_MODEL] = vllm.connect(stopping)
            if stopping.is_set():
                return
        for name, environment in environments.items():
            say(f"Starting the server of {name}." if further else "Starting the model server.")
            servers[name] = running.enter_context(SupervisedServer(environment, stopping, say))
            servers[name].start()
            if stopping.is_set():
                return
        with stack:
            first_key = next(iter(api_keys.values()), None)
            _announce(settings, stack.url, stack.runtime_url, first_key, as_json)
            watch_all(servers, stopping, say)
            say("Stopping, once the requests in flight are answered. Ctrl-C again stops now.")


def _keys_by_name(options: list[str]) -> dict[str, str]:
    keys: dict[str, str] = {}
    for option in options:
        # The padding at the end of a base64 key does not make the rest of it a name.
        named = re.fullmatch(r"([\w-]+)=([^=].*)", option, re.ASCII)
        name, value = (named[1].lower(), named[2]) if named else (DEFAULT_KEY, option)
        if not (value.isascii() and value.split() == [value]):
            raise SagetextError("--api-key must be ASCII, with no spaces, and cannot be empty.")
        if name in keys:
            raise SagetextError(
                f"--api-key gives the key {name} twice. Give each its own name, as NAME=VALUE."
            )
        if value in keys.values():
            raise SagetextError(f"--api-key gives {name} another key's value. Make them differ.")
        keys[name] = value
    return keys


def _check(settings: "Settings") -> None:
    if not settings.streams and settings.timeout.total_seconds() > BUFFERED_GATEWAY_LIMIT:
        raise SagetextError(
            f"Setting 'timeout': above {BUFFERED_GATEWAY_LIMIT}s it needs streaming. "
            "Remove streaming = false, or lower the timeout."
        )


def _announce(
    settings: "Settings", url: str, runtime_url: str, api_key: str | None, as_json: bool
) -> None:
    facts = {"url": url, "runtime_url": runtime_url, "endpoint": settings.names.endpoint}
    print(json.dumps(facts) if as_json else url, flush=True)
    say(f"\nReady. Open {url}/ in a browser, or run:\n\n  {_example(settings, url, api_key)}\n")
    if settings.hosting.streams and not settings.streams:
        say("Streams arrive in one piece. Add -c streaming=true to see tokens as they come.")
    say("Ctrl-C stops it.")


def _example(settings: "Settings", url: str, api_key: str | None) -> str:
    path = f"/{settings.resource}" if settings.generates else first_path(TASKS[settings.task])
    address = url + ("/predict" if settings.handler else path)
    text = "Machine learning is great for humanity. It helps"
    ranking = {"query": "What helps?", "documents": [text, "It rained."]}
    body = json.dumps(ranking if settings.task == RERANK.name else {"input": text})
    if settings.auth == "jwt":
        if sys.platform == "win32":
            token = '@{Authorization = "Bearer $env:SAGETEXT_TOKEN"}'
            return f"Invoke-RestMethod -Method Post {address} -Headers {token} -Body '{body}'"
        return f'curl {address} -H "Authorization: Bearer $SAGETEXT_TOKEN" -d {shlex.quote(body)}'
    if sys.platform == "win32":
        quoted = (api_key or "").replace("'", "''")
        key = f" -Headers @{{'x-api-key' = '{quoted}'}}" if api_key else ""
        return f"Invoke-RestMethod -Method Post {address}{key} -Body '{body}'"
    header = ["-H", f"x-api-key: {api_key}"] if api_key else []
    return shlex.join(["curl", address, *header, "-d", body])
