"""State changes of runs and versions, each inside the caller's transaction."""
