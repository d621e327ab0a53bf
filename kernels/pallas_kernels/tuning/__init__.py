"""How a kernel gets its config."""
