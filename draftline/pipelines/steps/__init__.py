"""The kinds of step, and the SQL expressions that they evaluate."""
