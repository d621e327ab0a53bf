"""Inputs, accuracy, clocks, sampling and device facts."""
