"""Options that many optimizers share."""

from optlab.catalog.option import Option, Options


def lr(default: float) -> dict[str, Option]:
    return {"lr": Option("float", default, "peak learning rate", above=0)}


def weight_decay(default: float) -> dict[str, Option]:
    return {"weight_decay": Option("float", default, "not applied to biases and norms")}


def betas(first: float = 0.9, second: float = 0.999) -> dict[str, Option]:
    return {"betas": Option("floats", [first, second], "moment decay rates", length=2, below=1)}


def eps(default: float = 1e-8) -> dict[str, Option]:
    return {"eps": Option("float", default, "added to the denominator")}


def momentum(default: float = 0.9) -> dict[str, Option]:
    return {"momentum": Option("float", default, below=1)}


def adam(rate: float = 1e-3, decay: float = 0.01) -> dict[str, Option]:
    return lr(rate) | betas() | eps() | weight_decay(decay)


SGD = (
    lr(0.05)
    | momentum()
    | weight_decay(0.0)
    | {"nesterov": Option("bool"), "dampening": Option("float")}
)


def nesterov_fault(options: Options) -> str | None:
    if options.get("nesterov") and (not options["momentum"] or options.get("dampening")):
        return "nesterov needs a momentum above 0 and no dampening"
    return None
