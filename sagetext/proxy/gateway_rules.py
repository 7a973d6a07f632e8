"""What API Gateway does by itself, as the API construct sets it up and `local` imitates it."""

from sagetext.contract.errors import ApiError

# Triton's client sends tensors with no Content-Type, which the gateway would read as text.
BINARY_MEDIA_TYPES = ("*/*",)
# Lambda's limit on an event, and on a buffered reply.
MAX_EVENT_BYTES = 6 * 1024 * 1024

_KEY_HEADERS = {
    "key": "the x-api-key header",
    "bearer": "`Authorization: Bearer KEY` or the x-api-key header",
}


def gateway_errors(auth: str) -> dict[str, ApiError]:
    """The gateway's own refusals, by response type.

    The messages are fixed, because the gateway's own can hold an account id or an ARN.
    """
    denied = "This API takes requests signed with AWS credentials that may call execute-api:Invoke."
    unknown = "There is no such route. Check the URL, which must hold the stage."
    if auth in _KEY_HEADERS:
        denied = (
            f"The API key is missing or wrong. Send it in {_KEY_HEADERS[auth]}. "
            "A new key can take a few minutes to work."
        )
    elif auth == "none":
        denied = "The gateway refused this request. Check the URL, which must hold the stage."
    return {
        "UNAUTHORIZED": ApiError(401, denied),
        "INVALID_API_KEY": ApiError(403, denied),
        "ACCESS_DENIED": ApiError(403, denied),
        # Under IAM it means an unsigned request. Otherwise it means an unknown path.
        "MISSING_AUTHENTICATION_TOKEN": (
            ApiError(403, denied) if auth == "iam" else ApiError(404, unknown)
        ),
        "REQUEST_TOO_LARGE": ApiError(413, "The body is too large. Send a shorter one."),
        "THROTTLED": ApiError(429, "Too many requests a second. Slow down.", retry_after=1),
        "QUOTA_EXCEEDED": ApiError(429, "This key has used its daily_quota. Try again tomorrow."),
        "INTEGRATION_TIMEOUT": ApiError(504, "No answer came within the `timeout` setting."),
        "DEFAULT_4XX": ApiError(
            400, "The gateway refused this request. Check its URL, headers and credentials."
        ),
        "DEFAULT_5XX": ApiError(500, "The gateway could not get an answer. Try again."),
    }
