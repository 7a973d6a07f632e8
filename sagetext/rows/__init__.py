"""Reading and writing files of prompts, for `verify` and `batch`."""
