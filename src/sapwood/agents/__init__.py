"""Episodes of one turn or several: environments, tools and rewards. Nothing here talks to other ranks."""
