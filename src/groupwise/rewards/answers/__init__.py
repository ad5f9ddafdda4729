"""Reading a final answer out of a reply, and comparing it with the gold answer exactly."""
