"""Text: finding, reading and tokenizing it, and cutting it into rows."""
