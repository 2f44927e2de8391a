class UsageError(Exception):
    """Bad usage or input. The command line prints the message as one line and exits with 2."""
