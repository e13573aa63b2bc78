"""The state of delayed scaling, and how it stays right under JAX's transforms."""
