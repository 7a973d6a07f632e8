"""A `docker` command for a build or for the CDK's CLI, over one of the engines."""

import argparse
from pathlib import Path

from tests.emulator import registry, rpc

_SCRIPT = """
status, output = call("docker", sys.argv[1:], os.getcwd(), dict(os.environ))
if "--password-stdin" in sys.argv:
    sys.stdin.read()
print(output)
sys.exit(status)
"""


def _build_options(arguments):
    parser = argparse.ArgumentParser()
    for name in ("file", "platform", "tag", "output", "progress", "provenance", "sbom"):
        parser.add_argument(f"--{name}", default="")
    parser.add_argument("--secret", action="append", default=[])
    parser.add_argument("--build-arg", default="")
    parser.add_argument("context")
    return parser.parse_args(arguments)


class DockerCommand:
    """`connect(service, variables)` gives a client with the credentials in `variables`."""

    def __init__(self, engine, connect):
        self._engine = engine
        self._connect = connect
        # The config and the manifest's type, by name.
        self._images = {}
        self._logins = set()

    def install(self, folder, url):
        rpc.write_command(folder / "docker", url, _SCRIPT)

    def docker(self, arguments, folder, variables):
        """The exit status and the output."""
        match arguments:
            case ["buildx", "build", *rest] | ["build", *rest]:
                return self._build(_build_options(rest), Path(folder), variables)
            case ["inspect", name]:
                return (0, "[]") if name in self._images else (1, "no such object")
            case ["tag", old, new]:
                self._images[new] = self._images[old]
            case ["login", *_, address]:
                self._logins.add(address.removeprefix("https://"))
            case ["push", uri] if uri.partition("/")[0] in self._logins:
                ecr = self._connect("ecr", variables)
                registry.push(ecr, *registry.place(uri), *self._images[uri])
            case _:
                return 1, f"cannot run docker {' '.join(arguments)}"
        return 0, ""

    def _build(self, options, folder, variables):
        # As with Docker's containerd store, an image is OCI unless the command says otherwise.
        docker_format = "oci-mediatypes=false" in options.output
        host = None
        if uri := options.build_arg.removeprefix("HOST="):
            if uri.partition("/")[0] not in self._logins:
                return 1, f"cannot pull {uri} without a login"
            manifest = registry.pull(self._connect("ecr", variables), *registry.place(uri))
            host = manifest["config"]["digest"]
        config, output = self._engine.build(
            folder / options.context, options, variables, docker_format=docker_format, host=host
        )
        if config is None:
            return 1, output
        self._images[options.tag] = (config, registry.DOCKER if docker_format else registry.OCI)
        return 0, output
