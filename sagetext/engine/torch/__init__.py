"""The runner for any model that transformers loads, on a CPU or on one GPU."""
