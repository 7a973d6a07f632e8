"""Answering a file of prompts: at a URL, in this process, or as a Batch Transform job."""
