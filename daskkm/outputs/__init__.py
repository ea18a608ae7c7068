"""Writing results: the output folder, labels, models and checkpoints."""
