"""Storing checkpoints and exports."""
