import pytest
from support.results import cell, read, repeats, write


@pytest.mark.parametrize(("samples", "warns"), [(16, False), (32, True)])
def test_losses_on_unequal_amounts_of_data_get_a_warning(tmp_path, samples, warns):
    trials = [*repeats(cell("single")), *repeats(cell("ddp"), samples_per_step=samples)]
    [group] = read(write(tmp_path, trials)).groups
    assert ["16 for single; 32 for ddp" in each for each in group.warnings] == [True] * warns
