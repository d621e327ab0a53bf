"""The matrix product: its interface, its plan, its kernel and its cost model."""
