"""A file for each family. Each defines `FAMILY`, and is found by lying here."""
