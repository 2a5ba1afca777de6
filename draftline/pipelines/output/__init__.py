"""A job's output folder: its manifest, its parts, and the reports and exports made from them."""
