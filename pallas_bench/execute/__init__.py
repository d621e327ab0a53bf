"""The run loop and its worker processes."""
