"""The names by which stacks, Lambda functions and commands find each other."""

from dataclasses import dataclass
from enum import StrEnum

# On every stack of a deployment, with its name as the value.
DEPLOYMENT_TAG = "sagetext:deployment"
VARIANT = "primary"
DEFAULT_KEY = "default"


class Output(StrEnum):
    """Stack outputs that commands read."""

    # The API stack. URL is the stage's, with no slash at the end.
    URL = "Url"
    RESOURCE = "Resource"
    AUTH = "Auth"
    CURL = "Curl"
    # Followed by the key's name, as `key_id_output` spells it.
    KEY_ID = "KeyId"
    # The endpoint stack.
    MODEL = "Model"
    INSTANCE_TYPE = "InstanceType"
    # The teardown stack: a duration, or "never".
    EXPIRES_AFTER = "ExpiresAfter"
    IDLE_AFTER = "IdleAfter"


def upload_prefix(name: str) -> str:
    """The prefix of a deployment's uploads in the CDK's bucket, which every app shares."""
    return f"sagetext/{name}/"


def key_id_output(key_name: str) -> str:
    return Output.KEY_ID + key_name.title().replace("-", "")


@dataclass(frozen=True)
class Names:
    name: str

    @property
    def endpoint(self) -> str:
        return f"{self.name}-endpoint"

    @property
    def component(self) -> str:
        """The inference component, which exists only where the endpoint scales to zero."""
        return f"{self.name}-component"

    @property
    def repository(self) -> str:
        return f"sagetext/{self.name}"

    @property
    def notices_topic(self) -> str:
        return f"{self.name}-notices"

    @property
    def teardown_stack(self) -> str:
        return f"{self.name}-Teardown"

    @property
    def image_stack(self) -> str:
        return f"{self.name}-Image"

    @property
    def endpoint_stack(self) -> str:
        return f"{self.name}-Endpoint"

    @property
    def api_stack(self) -> str:
        return f"{self.name}-Api"

    @property
    def ci_stack(self) -> str:
        return f"{self.name}-Ci"

    @property
    def stacks(self) -> tuple[str, ...]:
        """In the order of deployment. The CI stack is not one: it outlives a teardown."""
        return (self.teardown_stack, self.image_stack, self.endpoint_stack, self.api_stack)

    @property
    def endpoint_log_group(self) -> str:
        return f"/aws/sagemaker/Endpoints/{self.endpoint}"

    @property
    def component_log_group(self) -> str:
        return f"/aws/sagemaker/InferenceComponents/{self.component}"

    @property
    def log_group_prefix(self) -> str:
        """Starts the name of every other log group. The slash keeps similar names apart."""
        return f"/sagetext/{self.name}/"

    @property
    def parameter_prefix(self) -> str:
        """Starts the SSM parameters that record a postponement and the last teardown."""
        return f"/sagetext/{self.name}/"
