"""Hyperparameter searches: the `tune` job, and recipes as a KerasTuner `HyperModel`."""
