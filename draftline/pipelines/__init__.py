"""Jobs: reading their input, running their steps, and storing and exporting their rows."""
