"""Progress in Jupyter: a bar and the last lines, in plain HTML."""

import sys
import time
from html import escape

from rich.console import Console

from optlab.report.progress import ProgressDisplay
from optlab.report.text import visible
from optlab.schema.trial import Trial

_LAST_LINES = 4
_SECONDS_BETWEEN_UPDATES = 1.0


def progress_display(shown: bool) -> ProgressDisplay:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shown and hasattr(shell, "kernel"):
        return NotebookProgress()
    return ProgressDisplay(quiet=not shown)


class NotebookProgress(ProgressDisplay):
    """One output that updates in place, since every line printed would be an output of its own."""

    def __init__(self) -> None:
        from IPython.display import DisplayHandle

        super().__init__(console=Console(force_jupyter=False, force_terminal=False))
        self._lines: list[str] = []
        self._warnings: list[str] = []
        self._drawn_at = self._share = 0.0
        self._output = DisplayHandle()
        self._output.display({"text/plain": ""}, raw=True)

    def __exit__(self, *failure: object) -> None:
        super().__exit__(*failure)
        self._draw(ended=True)

    def say(self, message: str, style: str = "") -> None:
        self._lines.append(visible(message))
        self._share = self.share_done
        self._draw()

    def warn(self, message: str) -> None:
        self._warnings.append(f"warning: {visible(message)}")
        self._draw()

    def progressed(self, trial: Trial, step: int, loss: float | None) -> None:
        super().progressed(trial, step, loss)
        if time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_UPDATES:
            with self._lock:  # another device's thread may start a trial
                self._share = self.share_done
            self._draw()

    def _draw(self, ended: bool = False) -> None:
        self._drawn_at = time.monotonic()
        lines = self._lines if ended else self._lines[-_LAST_LINES:]
        log = "<pre>" + escape("\n".join(lines)) + "</pre>"
        if not ended:
            log = f'<progress value="{self._share:.3f}"></progress>{log}'
        elif len(lines) > _LAST_LINES:
            log = f"<details><summary>Progress</summary>{log}</details>"
        warnings = "".join(f'<p class="tex2jax_ignore">{escape(x)}</p>' for x in self._warnings)
        text = "\n".join([*self._warnings, *lines])
        self._output.update({"text/html": warnings + log, "text/plain": text}, raw=True)
