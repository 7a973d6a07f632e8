"""The custom resource that makes an image or an S3 object exist, by a build or by a copy.

A function runs for 15 minutes and a build can take longer, so the function hands what it
knows to a new invocation of itself.
"""

import contextlib
import functools
import json
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from botocore.exceptions import BotoCoreError, ClientError

from sagetext.contract.errors import SagetextError
from sagetext.contract.logs import log
from sagetext.lifecycle.builds.codebuild import Builds
from sagetext.lifecycle.builds.image_copy import ImageCopy
from sagetext.lifecycle.builds.results import Images, Objects
from sagetext.lifecycle.custom_resource import respond, with_retries
from sagetext.lifecycle.images import ImageUri
from sagetext.lifecycle.log_retention import set_retention
from sagetext.lifecycle.names import Names
from sagetext.lifecycle.removal.expiry import live_template
from sagetext.lifecycle.versions import VLLM_HUB, Origin, Versions, artifact_key

if TYPE_CHECKING:
    from boto3 import Session

# CloudFormation gives up after an hour, and we must say why before it does.
GIVE_UP_SECONDS = 57 * 60
# Enough for the longest step, which is the copy of one large layer. An hour then takes 12
# invocations, under the 16 at which Lambda's recursive loop detection stops a chain.
HAND_OVER_MILLISECONDS = 10 * 60 * 1000
POLL_SECONDS = 5


class ArtifactJob:
    """One request from CloudFormation. `context` is Lambda's."""

    def __init__(
        self,
        session: "Session",
        event: dict[str, Any],
        context: Any,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._session = session
        self._event = event
        self._context = context
        self._sleep = sleep
        self._wanted: dict[str, Any] = event["ResourceProperties"]
        self._progress: dict[str, Any] = event.setdefault("Progress", {"Started": time.time()})
        self._builds = Builds(session, sleep)
        self._results = (
            Images(session.client("ecr"), self._wanted["Repository"])
            if "Repository" in self._wanted
            else Objects(session.client("s3"), self._wanted["Bucket"])
        )

    def run(self) -> None:
        """Answers CloudFormation or hands over, whatever goes wrong."""
        try:
            deleting = self._event["RequestType"] == "Delete"
            finished = self._retrying(self._discard) if deleting else self._work()
        except Exception as error:
            reason = str(error) if isinstance(error, SagetextError | ClientError) else repr(error)
            log("job_failed", level="ERROR", request_id=self._event["RequestId"], reason=reason)
            if build_id := self._progress.get("BuildId"):
                self._builds.stop(build_id)
            respond(self._event, reason)
            return
        log("job_done" if finished else "job_handed_over", request_id=self._event["RequestId"])
        if finished:
            respond(self._event)

    def _work(self) -> bool:
        while not self._retrying(self._step):
            if time.time() - self._progress["Started"] > GIVE_UP_SECONDS:
                raise SagetextError(
                    "The build did not finish in the hour that CloudFormation allows. "
                    'Set a larger build_size, or build it with image = "docker".'
                )
            if self._context.get_remaining_time_in_millis() < HAND_OVER_MILLISECONDS:
                self._retrying(self._hand_over)
                return False
        self._tidy()
        return True

    def _retrying(self, action: Callable[[], bool]) -> bool:
        return with_retries(action, self._sleep)

    def _step(self) -> bool:
        if build_id := self._progress.get("BuildId"):
            return self._poll(build_id)
        on_the_hub = self._wanted.get("Origin", {}).get("platform") == VLLM_HUB
        if on_the_hub or self._results.has(self._wanted["Name"]):
            return True
        if "Source" in self._wanted:
            return self._copy(ImageUri.parse(self._wanted["Source"])).step()
        if "Project" not in self._wanted:
            raise SagetextError(
                f"The version that was rolled back to, {self._wanted['Name']}, is not kept here. "
                "Choose one from `sagetext history`, or run `sagetext rollback --undo`."
            )
        if built := self._built_elsewhere():
            return self._copy(built).step()
        # No stack owns the log group, since the rollback of a failed deploy would delete it.
        set_retention(self._session.client("logs"), self._wanted)
        self._progress["BuildId"] = self._builds.start(self._wanted["Project"])
        return False

    def _poll(self, build_id: str) -> bool:
        if not self._builds.succeeded(build_id):
            self._sleep(POLL_SECONDS)
            return False
        if not self._results.has(self._wanted["Name"]):
            (group,) = self._wanted["LogGroupNames"]
            raise SagetextError(f"The build succeeded but left no result. Its log is in {group}.")
        return True

    def _discard(self) -> bool:
        # CloudFormation empties a repository itself, but cannot delete a bucket that holds files.
        if isinstance(self._results, Objects):
            self._results.prune(keep=0)
        return True

    def _built_elsewhere(self) -> ImageUri | None:
        """The same image in another model's repository, as when a canary is promoted."""
        if "Origin" not in self._wanted or isinstance(self._results, Objects):
            return None
        ecr, tag = self._session.client("ecr"), self._wanted["Name"]
        account = self._context.invoked_function_arn.split(":")[4]
        for names, origin in self._versions.in_other_models(tag):
            # A dropped model's record outlives its repository.
            with contextlib.suppress(ecr.exceptions.RepositoryNotFoundException):
                if Images(ecr, names.repository).has(tag):
                    self._progress["Fingerprint"] = origin.fingerprint
                    return ImageUri(account, ecr.meta.region_name, names.repository, tag)
        return None

    @functools.cached_property
    def _versions(self) -> Versions:
        return Versions(self._session.client("ssm"), Names(self._wanted["Model"]))

    def _record_origin(self) -> bool:
        # An object's key begins with its tag.
        tag, origin = self._wanted["Name"].partition("/")[0], Origin(**self._wanted["Origin"])
        # Synthesis reads no remote model, so only the build knows its fingerprint.
        fingerprint = (
            origin.fingerprint
            or self._progress.get("Fingerprint")
            or self._versions.origins().get(tag, Origin()).fingerprint
            or ("BuildId" in self._progress and self._builds.fingerprint(self._progress["BuildId"]))
        )
        origin = replace(origin, fingerprint=fingerprint or "")
        self._versions.add(tag, origin, self._endpoint_template())
        return True

    def _copy(self, source: ImageUri) -> ImageCopy:
        return ImageCopy(
            self._session.client("ecr", region_name=source.region),
            source,
            self._session.client("ecr"),
            self._wanted["Repository"],
            self._wanted["Name"],
            self._wanted["Architecture"],
        )

    def _hand_over(self) -> bool:
        self._session.client("lambda").invoke(
            FunctionName=self._context.invoked_function_arn,
            InvocationType="Event",
            Payload=json.dumps(self._event),
        )
        return True

    def _tidy(self) -> None:
        try:
            if "Origin" in self._wanted:
                self._retrying(self._record_origin)
        except (BotoCoreError, ClientError) as error:
            log("origin_unrecorded", level="WARNING", error=str(error))
        # The endpoint runs the previous result until its own stack has been updated.
        previous = self._event.get("OldResourceProperties", {}).get("Name", "")
        try:
            own = [self._wanted["Name"], *self._wanted.get("HostTags", [])]
            in_use = "\n".join([*own, previous, self._endpoint_template()])
            self._results.prune(int(self._wanted["Keep"]), in_use)
            if "Origin" in self._wanted and isinstance(self._results, Objects):
                self._versions.forget_pruned(lambda tag: self._results.has(artifact_key(tag)))
        except (BotoCoreError, ClientError) as error:
            log("old_results_remain", level="WARNING", error=str(error))

    def _endpoint_template(self) -> str:
        """After updates that were rolled back, it names an older result than the previous one."""
        return live_template(self._session.client("cloudformation"), self._wanted["UsedBy"])
