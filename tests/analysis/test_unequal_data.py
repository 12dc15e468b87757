import pytest
from support.results import cell, read, repeats, write

from optlab.schema.result import Provenance
from optlab.schema.trial import Choice


@pytest.mark.parametrize(("samples", "warns"), [(16, False), (32, True)])
def test_losses_on_unequal_amounts_of_data_get_a_warning(tmp_path, samples, warns):
    trials = [*repeats(cell("single")), *repeats(cell("ddp"), samples_per_step=samples)]
    [group] = read(write(tmp_path, trials)).groups
    assert ["16 for single; 32 for ddp" in each for each in group.warnings] == [True] * warns


@pytest.mark.parametrize(("second", "warns"), [("new", False), ("old", True)])
def test_a_file_has_changed_only_between_trials_of_the_same_code(tmp_path, second, warns):
    def trials(label, folder, digest):
        mine = Choice(
            axis="optimizer",
            name="make",
            label=label,
            options={"note": label},
            target=f"/{folder}/optim.py:make",
            search_path=(f"/{folder}",),
            digests={"target": folder},
        )
        return repeats(cell(label, optimizer=mine), inputs={"optim.py": digest})

    [group] = read(write(tmp_path, trials("a", "old", "1") + trials("b", second, "2"))).groups
    assert ["optim.py changed" in each for each in group.warnings] == [True] * warns


@pytest.mark.parametrize(
    ("second", "warning"),
    [
        ({"inputs": {"data": "listing 2 []"}}, "data changed"),
        ({"inputs": {"data": 'listing 2 ["*.pt"]'}}, None),  # which leaves out its own output
        ({"provenance": Provenance(optlab="0.1.0", source="b")}, "own source changed"),
    ],
)
def test_trials_of_other_listings_or_other_source_get_a_warning(tmp_path, second, warning):
    first = {"inputs": {"data": "listing 1 []"}, "provenance": Provenance(optlab="0", source="a")}
    trials = repeats(cell("a"), **first) + repeats(cell("b"), **first | second)
    [group] = read(write(tmp_path, trials)).groups
    assert [warning in each for each in group.warnings] == [True] * bool(warning)
