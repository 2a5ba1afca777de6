"""The Engine protocol, its backends, and the two ways to drive one: `LLM` and `EngineThread`."""
