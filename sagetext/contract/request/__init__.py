"""The one definition of each request field, from which every hop reads a request."""
