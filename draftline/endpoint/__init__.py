"""The OpenAI-compatible HTTP endpoint. `actors.serve` deploys it on Ray Serve."""
