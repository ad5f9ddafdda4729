"""Drawing replies from the policy."""
