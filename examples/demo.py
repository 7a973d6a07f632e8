"""`make demo`: synthesize the stacks, then send the tutorial's request through the local path.

It needs no AWS account, and uses none that it might find.
"""

import json
import os
import socket
import subprocess
import sys

from sagetext.client import Client
from sagetext.local.loopback import loopback_environment

REQUEST = {
    "input": "Machine learning is great for humanity. It helps",
    "length": 50,
    "repetition_penalty": 10,
    "num_return_sequences": 1,
}


def synthesize() -> None:
    # The CDK looks for credentials even to synthesize, so send it to a port that refuses.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        offline = loopback_environment(os.environ, f"http://127.0.0.1:{closed.getsockname()[1]}")
        subprocess.run(["cdk", "synth", "--quiet", "--no-notices"], env=offline, check=True)


def ask() -> object:
    command = [sys.executable, "-m", "sagetext", "local", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as local:
        try:
            url = local.stdout.readline().strip() if local.stdout else ""
            if not url:
                sys.exit("`sagetext local` did not start. The lines above give the cause.")
            with Client(url) as client:
                return client.request("POST", "/gettext", REQUEST)
        finally:
            local.terminate()


if __name__ == "__main__":
    print("1/2 Synthesizing the stacks into cdk.out", flush=True)
    synthesize()
    print("\n2/2 Starting the gateway, the Lambda code and the model on this machine", flush=True)
    reply = ask()
    print(f"\nPOST /stage/gettext {json.dumps(REQUEST)}\n\n{json.dumps(reply, indent=2)}")
