"""Calls between the tests and their processes, on loopback. It needs only the standard library."""

import json
import socketserver
import sys
import threading
import xmlrpc.client
import xmlrpc.server
from pathlib import Path

_COMMAND = """#!{python} -S
import functools, os, sys
sys.path.insert(0, {root!r})
from tests.emulator import rpc
call = functools.partial(rpc.call, {url!r})
"""


class Server(socketserver.ThreadingMixIn, xmlrpc.server.SimpleXMLRPCServer):
    daemon_threads = True

    def __init__(self, functions, port=0):
        super().__init__(("127.0.0.1", port), logRequests=False)
        self._functions = {function.__name__: function for function in functions}
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def _dispatch(self, method, params):
        # As JSON, because XML cannot carry the control characters in a program's output.
        return json.dumps(self._functions[method](*json.loads(params[0])))

    def close(self):
        self.shutdown()
        self.server_close()


def call(url, function, *arguments):
    with xmlrpc.client.ServerProxy(url) as proxy:
        return json.loads(getattr(proxy, function)(json.dumps(arguments)))


def write_command(path, url, script):
    """A program that runs `script`, in which `call(function, ...)` reaches the server at `url`."""
    root = str(Path(__file__).resolve().parents[2])
    path.parent.mkdir(exist_ok=True)
    path.write_text(_COMMAND.format(python=sys.executable, root=root, url=url) + script)
    path.chmod(0o755)
