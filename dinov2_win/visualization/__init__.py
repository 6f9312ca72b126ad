"""Pictures of what a model sees and has learnt, and the report of a run."""
