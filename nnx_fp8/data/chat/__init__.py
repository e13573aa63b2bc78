"""Conversations: rendering them by a template, and packing them into rows."""
