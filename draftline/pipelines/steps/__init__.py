"""The kinds of step, and the expressions and functions that they evaluate."""
