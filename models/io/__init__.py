"""Stored models: loading, scoring and exporting runs and Hugging Face folders."""
