"""The comments API, and the steps of the reusable workflow."""
