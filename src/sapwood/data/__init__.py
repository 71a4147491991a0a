"""From data files to examples."""
