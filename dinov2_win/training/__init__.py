"""Everything around the method. `trainer.py` has the loop, and `train_step.py` one step of it."""
