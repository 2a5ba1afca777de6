"""An output folder: its location, its manifest and its parts."""
