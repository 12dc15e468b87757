import vl_convert

from optlab.report.bundle import vega_script


def test_the_script_is_bundled_once_and_again_if_the_cache_is_damaged(tmp_path, monkeypatch):
    bundles = iter(["first('</script>')", "second()"])
    monkeypatch.setattr(vl_convert, "javascript_bundle", lambda: next(bundles))
    monkeypatch.setenv("OPTLAB_CACHE", str(tmp_path))
    assert vega_script() == vega_script() == r"first('\x3c/script>')"
    [kept] = tmp_path.iterdir()
    kept.write_bytes(kept.read_bytes()[:-3])
    assert vega_script() == "second()"
