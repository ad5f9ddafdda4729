"""Rewards: the built-in graders, and calling users' functions as TRL does."""
