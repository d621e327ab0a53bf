"""Times that others measured and published, and the fits of our models to them."""
