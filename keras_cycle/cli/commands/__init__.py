"""One module for each command, found by its name.

Its docstring is its help. It has `define_flags(values)` and `run(values)`, and imports the job
inside `run`, so that `--help` loads neither NumPy nor a backend.
"""
