"""Gradients of a whole model: `grad`, microbatches, and casting each kernel once."""
