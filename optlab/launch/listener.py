"""What a launcher tells whoever is watching."""

import warnings

from optlab.schema.result import Result
from optlab.schema.trial import Trial


class Listener:
    """This base shows warnings alone."""

    def planned(self, missing: list[Trial], stored: int) -> None:
        """A round of trials begins; `stored` more of its trials already have results."""

    def started(self, trial: Trial) -> None:
        pass

    def progressed(self, trial: Trial, step: int, loss: float | None) -> None:
        pass

    def finished(self, result: Result) -> None:
        pass

    def warn(self, message: str) -> None:
        warnings.warn(message, stacklevel=2)
