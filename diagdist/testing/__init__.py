"""The pytest plugin. Its markers, fixtures and option are public; its modules are not."""
