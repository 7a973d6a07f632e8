"""Python imports this as each client starts. It ends one that is about to call an outside host."""

import os
import sys


def _keep_to_loopback(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        print(f"A client tried to reach {host}.", file=sys.stderr, flush=True)
        # The client could catch an exception, and the test would then pass.
        os._exit(1)


sys.addaudithook(_keep_to_loopback)
