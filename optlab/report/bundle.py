"""Vega's JavaScript, ready to stand inside a script element."""

import hashlib
import re
from contextlib import suppress
from importlib.metadata import version

from optlab.files import cache_folder, write_text


def vega_script() -> str:
    """Bundling takes seconds, so the script is kept in the cache, under a line with its hash."""
    path = cache_folder() / f"vega-{version('vl-convert-python')}.js"
    with suppress(OSError, UnicodeDecodeError):
        stamp, _, script = path.read_bytes().decode().partition("\n")
        if stamp == _stamp(script):
            return script

    import vl_convert

    # Its stub wrongly requires `snippet`; without one, the bundle defines `vegaEmbed`.
    bundle = vl_convert.javascript_bundle()  # type: ignore[call-arg]
    script = re.sub(r"<(?=/script|!--)", r"\\x3c", bundle, flags=re.IGNORECASE)
    with suppress(OSError):
        write_text(path, f"{_stamp(script)}\n{script}")
    return script


def _stamp(script: str) -> str:
    return f"// {hashlib.sha256(script.encode()).hexdigest()}"
