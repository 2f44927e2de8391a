"""Finding the setting behind a failure, trying candidate fixes, and writing them out."""
