"""What several commands share: reading flags, and building, training or dry-running a job.

`arguments.py` serves every command, and the rest mostly the two training commands. For those, start
at `command_line.py`, which parses the settings of `flags.py`, and go on to `job.py`.
"""
