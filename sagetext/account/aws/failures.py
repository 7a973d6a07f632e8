"""Turns what boto3 raises into one line that names the cause and the fix."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from botocore import exceptions as boto

from sagetext.contract.errors import SagetextError

_DENIED = {"AccessDenied", "AccessDeniedException", "UnauthorizedOperation", "Forbidden", "403"}
_THROTTLED = {
    *("Throttling", "ThrottlingException", "ThrottledException", "TooManyRequestsException"),
    *("RequestLimitExceeded", "PriorRequestNotComplete", "SlowDown"),
}
_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "RequestExpired"}
_REJECTED = {"InvalidClientTokenId", "UnrecognizedClientException", "InvalidAccessKeyId"}
_BAD_SIGNATURE = {"SignatureDoesNotMatch", "InvalidSignatureException", "IncompleteSignature"}
_NETWORK = boto.ConnectionError | boto.HTTPClientError
_SIGN_IN = "Sign in again (`aws sso login`, or `aws configure`), or choose another --profile."


class AwsError(SagetextError):
    """A call to AWS that failed, or could not be made. `code` is AWS's, where it answered."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code

    @property
    def passing(self) -> bool:
        """Whether the same call may work a little later."""
        return self.code in _THROTTLED or isinstance(self.__cause__, _NETWORK)


@contextmanager
def aws_errors() -> Iterator[None]:
    """Raises AwsError in place of any of boto3's errors. Also a decorator."""
    try:
        yield
    except boto.ClientError as error:
        raise AwsError(_describe_reply(error), error_code(error)) from error
    except boto.BotoCoreError as error:
        raise AwsError(_describe_attempt(error)) from error


@contextmanager
def telling(say: Callable[[str], object], subject: str) -> Iterator[None]:
    """For a step that may fail alone: `say` gets what AWS refused."""
    try:
        with aws_errors():
            yield
    except AwsError as error:
        say(f"{subject}: {error}")


def noting(unknown: list[str], subject: str) -> AbstractContextManager[None]:
    """For one part of a report: what AWS would not tell is added to `unknown`."""
    return telling(unknown.append, subject)


def error_code(error: boto.ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")


def one_line(text: str) -> str:
    """Text from an account, with nothing that a terminal would act on."""
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def _describe_reply(error: boto.ClientError) -> str:
    code, call = error_code(error), error.operation_name
    message = one_line(error.response.get("Error", {}).get("Message") or "")
    if code in _DENIED:
        action = re.search(r"perform: ([\w-]+:\w+)", message)
        return (
            f"These credentials may not call {action[1] if action else call}. "
            "Ask for that permission, or choose another --profile."
        )
    if code in _THROTTLED:
        return f"AWS is throttling {call}. Try again in a minute."
    if code in _EXPIRED:
        return f"The AWS credentials have expired. {_SIGN_IN}"
    if code in _REJECTED:
        return f"AWS does not know these credentials, or the region is not enabled. {_SIGN_IN}"
    if code in _BAD_SIGNATURE:
        return "AWS refused the request's signature. Check the secret key and the computer's clock."
    return f"AWS refused {call} with {code}: {message or 'no reason was given.'}"


def _describe_attempt(error: boto.BotoCoreError) -> str:
    said = one_line(str(error)).rstrip(".")
    if isinstance(error, boto.NoCredentialsError):
        return (
            "No AWS credentials were found. Run `aws configure` or `aws sso login`, or pass "
            "--profile. `sagetext local` needs no account."
        )
    if isinstance(error, boto.ProfileNotFound):
        return f"{said}. `aws configure list-profiles` shows the ones that you have."
    if isinstance(error, boto.SSOError | boto.TokenRetrievalError | boto.CredentialRetrievalError):
        return f"The AWS credentials could not be loaded: {said}. {_SIGN_IN}"
    if isinstance(error, _NETWORK):
        return f"Cannot reach AWS: {said}. Check the network, any proxy, and the region's name."
    return f"The AWS configuration will not do: {said}. Check it with `aws configure list`."
