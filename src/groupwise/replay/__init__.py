"""Checking a run: grading its saved episodes again, and computing a step again."""
