"""Studies: arms, data sets and seeds, and what their runs say together."""
