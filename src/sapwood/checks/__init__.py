"""Checks of one model against the plain reference, and of a cluster."""
