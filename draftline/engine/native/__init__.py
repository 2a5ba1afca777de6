"""The native backend: a scheduler, a paged cache and one step loop."""
