"""Predicts a whole program's time: Pallas kernels by the simulator, and XLA's by a model."""
