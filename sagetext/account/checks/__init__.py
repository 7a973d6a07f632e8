"""What `sagetext check` asks of an account before a deploy."""
