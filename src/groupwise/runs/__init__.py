"""The run folder: writing it, and reading it without torch."""
