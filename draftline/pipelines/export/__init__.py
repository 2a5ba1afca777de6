"""Reading a finished job: its status, exports and report."""
