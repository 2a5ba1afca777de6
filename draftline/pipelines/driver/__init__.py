"""Planning a job, running or resuming it, and showing its progress."""
