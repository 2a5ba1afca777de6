"""`call_tools`: functions that a model may call, and the loop that runs its calls and gives it the results."""
