"""The sizes and data of a VALL-E-style config, on the stand-in workload."""

from optlab.catalog.option import Option
from optlab.convert.config import FLAG, TEXT, WHOLE, Config
from optlab.convert.draft import Draft

_SIZES = {"dim": "width", "heads": "heads", "layers": "depth", "len": "context", "tokens": "vocab"}
_HEAD_WIDTH = 64
_MOST_HEADS = 1024


def convert_workload(config: Config, draft: Draft) -> None:
    _data(config.section("dataset"), draft)
    models = (
        config.at("models", "_models")
        if config.at("models").has("_models")
        else config.at("models")
    )
    if isinstance(models.value, list) and models.value:
        for index in range(1, len(models.value)):
            models.fates[(*models.path, index)] = "a trial trains one model, the first"
        models = models.at(0)
    sizes = models.at("size") if isinstance(models.peek("size"), dict) else models
    for key, option in _SIZES.items():
        section = models if models.has(key) else sizes
        if value := section.take(key, WHOLE):  # 0 leaves it to the data
            options = {option: value}
            if key == "dim":
                heads = range(min(max(1, value // _HEAD_WIDTH), _MOST_HEADS), 0, -1)
                options["heads"] = next(count for count in heads if value % count == 0)
            draft.attempt_workload(options, section, key)
    models.drop_rest("it describes your model, for which a GPT stands in")


def _data(dataset: Config, draft: Draft) -> None:
    if dataset.take("use_hdf5", FLAG):
        path = draft.folder / dataset.take("hdf5_name", TEXT, "data.h5")
        if draft.attempt_workload({"data": str(path)}, dataset, "use_hdf5", "hdf5_name"):
            dataset.drop("optlab splits the HDF5 file's tokens itself", "training", "validation")
            return
    else:
        dataset.drop("use_hdf5 is not set", "hdf5_name")
    for key, option in (("training", "data"), ("validation", "val_data")):
        paths = dataset.take(key, Option("strings")) or []
        if len(paths) > 1:
            dataset.drop(f"workload.{option} is one file of text or tokens", key)
        elif paths and (option == "data" or "data" in draft.workload):
            draft.attempt_workload({option: str(draft.folder / paths[0])}, dataset, key)
        elif paths:
            dataset.drop("it goes with the training data, which is not carried over", key)
