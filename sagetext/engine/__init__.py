"""Generates text: a scheduler and a sampler over a runner. It knows nothing of HTTP or AWS."""
