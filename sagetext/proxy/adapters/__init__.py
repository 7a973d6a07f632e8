"""An adapter for each backend: it turns our routes into that server's own requests."""
