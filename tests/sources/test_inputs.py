from optlab.sources.inputs import InputWatch, have_changed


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
