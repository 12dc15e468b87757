"""Techniques from users' code and from other packages' entry points."""

import warnings
from functools import cache
from importlib.metadata import entry_points

from optlab.catalog.host import Need, package
from optlab.catalog.option import Option
from optlab.catalog.technique import OptimizerTechnique, Technique


def user_optimizer(name: str, factory: str, needs: tuple[Need, ...] = ()) -> OptimizerTechnique:
    """Any `torch.optim.Optimizer`. Its options are passed on, and its own defaults hold."""
    return OptimizerTechnique(
        name=name,
        summary=f"Your own optimizer, {factory}",
        target="optlab.worker.treatments.user_optimizer:UserOptimizerTreatment",
        factory=factory,
        options={"lr": Option("float", above=0)},
        open_options=True,
        needs=needs,
    )


@cache
def installed() -> tuple[Technique, ...]:
    """Entries of the groups `optlab.optimizers` (a class) and `optlab.techniques` (a Technique)."""
    points = entry_points()
    found: list[Technique] = []
    for point in points.select(group="optlab.optimizers"):
        owners = [point.dist.name.lower().replace("_", "-").replace(".", "-")] if point.dist else []
        found.append(user_optimizer(point.name, point.value, tuple(map(package, owners))))
    for point in points.select(group="optlab.techniques"):
        try:
            entry = point.load()
            if not isinstance(entry, Technique):
                raise TypeError("it is not an optlab.catalog.Technique")
        except Exception as error:
            warnings.warn(f"The plug-in {point.value} did not load: {error}", stacklevel=2)
        else:
            found.append(entry)
    return tuple(found)
