"""Self-contained pages, their charts, and spreadsheets. Whatever is put in stays text."""
