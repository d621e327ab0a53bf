"""Compiles for a card that may be absent, and reads the machine code."""
