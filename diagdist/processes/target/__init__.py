"""Code that runs in the diagnosed interpreter: Python 3.8+, the standard library and torch."""
