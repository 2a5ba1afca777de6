"""Chat as models speak it: messages into a prompt, and a reply back into its parts."""
