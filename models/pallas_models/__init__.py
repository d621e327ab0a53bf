"""The Flax models that the suites time. They are private, and may change in any release."""

__all__: list[str] = []
