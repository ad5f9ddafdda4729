"""Training: the learner, the loop and evaluation."""
