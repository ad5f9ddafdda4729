"""Running episodes: sampling, grading, deadlines and censoring."""
