"""vLLM behind the Engine protocol. Only `client` imports it, so settings can be checked without it."""
