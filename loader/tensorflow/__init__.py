"""TensorFlow's own formats: checkpoints, SavedModels and frozen graphs."""
