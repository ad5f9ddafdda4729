"""Reading any trainer's log, and saying what it shows."""
