"""Diagnose PyTorch distributed by running it. The command line is the public interface."""

__version__ = "0.1.0"
