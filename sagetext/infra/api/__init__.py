"""A REST API in front of an endpoint."""

from sagetext.infra.api.text_api import TextApi

__all__ = ["TextApi"]
