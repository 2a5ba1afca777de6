"""What Ray runs: the Ray Data worker and the Ray Serve deployment."""
