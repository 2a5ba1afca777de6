"""The `api` backend: a model behind an OpenAI-compatible URL."""
