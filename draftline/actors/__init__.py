"""What runs in a worker: a job's model with its crash search, and the Ray Serve deployment."""
