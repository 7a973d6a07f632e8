"""Holds every call that our code makes in the emulator to the role that would make it on AWS.

ministack enforces IAM only on the calls that reach it, and the commands run there as the account's
root. So each process reports its calls here, through botocore's client-side monitoring. A report
names the action but not the resource.
"""

import json
import socketserver
import threading
from collections import defaultdict
from functools import cache

import botocore.session

from tests.fixtures.synthesis import listed
from tests.infra.policies import NEEDS_NO_PERMISSION, action


class Audit(socketserver.UDPServer):
    """`command_actions` are those of the pipeline's role. `role_of` names an access key's role."""

    def __init__(self, cloud, command_actions, role_of):
        super().__init__(("127.0.0.1", 0), None)
        self._cloud = cloud
        # By role, or None for a command. They are kept, since a rollback soon deletes its roles.
        self.allowed = defaultdict(set, {None: set(command_actions)})
        self._role_of = role_of
        # Each is a role's name, or None for a command, with an action.
        self.seen = set()
        self.refused = set()
        self.environment = {"AWS_CSM_ENABLED": "true", "AWS_CSM_PORT": str(self.server_address[1])}
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, request, client_address):
        report = json.loads(request[0])
        if "AccessKey" not in report:
            return
        role = self._role_of(report["AccessKey"])
        asked = action(_service_name(report["Service"]), report["Api"])
        if (role, asked) not in self.seen:
            self.seen.add((role, asked))
            if role and asked not in self.allowed[role]:
                self.allowed[role] = self._granted(role)
            if asked not in NEEDS_NO_PERMISSION | self.allowed[role]:
                self.refused.add((role, asked))

    def handle_error(self, request, client_address):
        """A report that could not be judged must not pass."""
        self.refused.add(("unjudged", request[0].decode()))
        super().handle_error(request, client_address)

    def _granted(self, role):
        iam = self._cloud.client("iam")
        policies = (
            iam.get_role_policy(RoleName=role, PolicyName=name)["PolicyDocument"]
            for name in iam.list_role_policies(RoleName=role)["PolicyNames"]
        )
        statements = [statement for policy in policies for statement in policy["Statement"]]
        return {name for statement in statements for name in listed(statement["Action"])}


@cache
def _service_name(service_id):
    """boto3's name for a service, from an id such as `CloudWatch Logs`."""
    known = {n.replace("-", ""): n for n in botocore.session.Session().get_available_services()}
    words = service_id.lower().split()
    return known.get("".join(words)) or known[words[-1]]
