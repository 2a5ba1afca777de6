"""From a record to the tokens that a model sees, and from its reply back to messages."""
