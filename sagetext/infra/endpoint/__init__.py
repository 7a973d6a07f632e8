"""A SageMaker endpoint, with its role, scaling and alarms."""

from sagetext.infra.endpoint.text_endpoint import TextEndpoint

__all__ = ["TextEndpoint"]
