"""Models that see: the tokens that stand for an image, and the tower that gives their embeddings."""
