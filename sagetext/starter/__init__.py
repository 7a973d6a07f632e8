"""The app that `sagetext init` writes and upgrades."""
