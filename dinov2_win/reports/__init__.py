"""Pictures of what a model sees and has learned, for the `visualize` command and for a run's report."""
