"""The job: plan, read, write, resume and submit."""
