"""Guessing tokens ahead. A draft is kept only if the sampler picks it too, so nothing here changes a result."""
