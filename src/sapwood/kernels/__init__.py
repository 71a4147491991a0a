"""The arithmetic: attention over ranges, and the head in chunks."""
