"""Archives of runs and studies, which anyone can check with standard tools."""
