"""Self-supervised training. `step.Trainer` is the method; `run.train` is everything around it."""
