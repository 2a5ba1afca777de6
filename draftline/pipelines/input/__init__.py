"""Reading prompt files: finding them, parsing them, staging them and turning records into rows."""
