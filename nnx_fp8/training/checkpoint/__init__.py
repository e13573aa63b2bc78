"""Checkpoints: their folders, their arrays, and restoring them into a model."""
