"""Rows from users' files, folders and hub data sets."""
