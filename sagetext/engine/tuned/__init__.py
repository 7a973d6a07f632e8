"""The tuned runner: the model families that our own kernels run on a CPU."""
