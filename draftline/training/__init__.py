"""Training an MTP head for a frozen model on that model's own output."""
