"""A typed client for a deployment, or for `sagetext local`."""

from sagetext.client.text_client import ChatOptions, ChatReply, Client, Options, run
from sagetext.client.transport import RequestError

__all__ = ["ChatOptions", "ChatReply", "Client", "Options", "RequestError", "run"]
