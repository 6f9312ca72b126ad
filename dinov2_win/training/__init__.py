"""Self-supervised training. `step.TrainStep` is the method; `run.train` is everything around it."""
