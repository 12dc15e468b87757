import gzip

import numpy as np

from optlab.data.inputs import InputWatch, have_changed


def test_data_that_is_edited_during_a_trial_is_not_taken_for_its_log(tmp_path):
    data, log, folders = tmp_path / "data.txt", tmp_path / "log.txt", [str(tmp_path)]
    for path in (data, log):
        path.write_text("a")
    watch = InputWatch()
    with watch.watching(folders, [str(log)]):
        data.read_text()
        log.write_text(log.read_text() + "b")
    assert list(watch.digests()) == ["data.txt"]
    assert not have_changed(watch.digests(), folders)

    data.write_text("edited")
    assert have_changed(watch.digests(), folders)


def test_numpy_still_reads_compressed_text_after_it_was_watched(tmp_path, monkeypatch):
    # As in a new process, where NumPy has opened nothing yet.
    monkeypatch.setattr(np.lib._datasource, "_file_openers", np.lib._datasource._FileOpeners())
    (tmp_path / "plain.txt").write_text("1")
    (tmp_path / "packed.txt.gz").write_bytes(gzip.compress(b"2"))
    watch = InputWatch()
    with watch.watching([str(tmp_path)], []):
        np.loadtxt(tmp_path / "plain.txt")
    assert list(watch.digests()) == ["plain.txt"]
    assert np.loadtxt(tmp_path / "packed.txt.gz") == 2
