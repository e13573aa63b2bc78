"""Labelled images: reading, resizing and augmenting them."""
