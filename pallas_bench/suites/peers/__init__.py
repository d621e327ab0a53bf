"""Helpers for the rows that run other libraries' kernels, which we call peers."""
