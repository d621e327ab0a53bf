"""Rows and the run folder."""
