"""A run's folder and its report."""
