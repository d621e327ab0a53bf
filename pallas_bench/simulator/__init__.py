"""Predicts a compiled kernel's time on a card, at full size, without running its arithmetic."""
