"""Turns each kernel that a model calls into a case, so that it is tuned or checked alone."""
