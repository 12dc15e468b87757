"""Size limits of suites and configs. Beyond them, parsing could hang or exhaust memory."""

MAX_BYTES = 128 * 1024
MAX_DEPTH = 32
MAX_WRITTEN = 5_000
"""Keys and values as written in the file."""
MAX_VALUES = 100_000
"""Keys and values once aliases are expanded."""
MAX_CHARACTERS = 1_000_000
"""Characters after expanding aliases, or a script's variables."""
MAX_CELLS = 100_000
MAX_TRIALS = 1_000_000
"""Cells times seeds."""

TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH}"
TOO_MANY = f"has more than the limit of {MAX_WRITTEN:,} keys and values"
TOO_LARGE = f"expands to more than the limit of {MAX_VALUES:,} values"
TOO_LONG = f"expands to more than the limit of {MAX_CHARACTERS:,} characters"
