"""Turn a text-generation model into a URL in your own AWS account."""

__version__ = "0.3.1"
