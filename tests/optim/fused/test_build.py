"""Finding and building the C library. Quick tests swap the kernels for a one-line source."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.programs import require_program

from optlab.optim.fused.cpu import build

SOURCE = '__attribute__((visibility("default"))) long long optlab_fingerprint(void) {'
SOURCE += " return OPTLAB_FINGERPRINT; }\n"


@pytest.fixture
def package(tmp_path, monkeypatch):
    require_program("cc")
    folder = tmp_path / "a package"
    folder.mkdir()
    (folder / "launch.c").write_text(SOURCE)
    monkeypatch.setattr(build, "FOLDER", folder)
    monkeypatch.setattr(build, "SOURCES", [folder / "launch.c"])
    monkeypatch.setenv("OPTLAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("CC", raising=False)
    return folder


def cached():
    return [path for path in build.cache_folder().rglob("*") if path.suffix != ".lock"]


def test_first_use_builds_once_and_later_uses_need_no_compiler(package, monkeypatch):
    with ThreadPoolExecutor(3) as pool:
        names = {library._name for library in pool.map(lambda _: build.find_library(), range(3))}
    assert names == set(map(str, cached()))
    monkeypatch.setenv("CC", "no-such-compiler")
    assert build.find_library()._name in names


def test_an_installed_library_serves_until_the_sources_change(package):
    build.compile_library(package / "_kernels.abi.so")
    assert Path(build.find_library()._name).parent == package
    (package / "launch.c").write_text(SOURCE + "/* edited */")
    assert Path(build.find_library()._name).parent == build.cache_folder()


def test_a_damaged_cache_is_built_again(package, tmp_path, monkeypatch):
    name = Path(build.find_library()._name).name
    monkeypatch.setenv("OPTLAB_CACHE", str(tmp_path / "other"))
    build.cache_folder().mkdir(parents=True)
    (build.cache_folder() / name).write_text("not a library")
    assert build.find_library().optlab_fingerprint() == build.fingerprint()


def test_an_unusable_cache_folder_does_not_stop_it(package, monkeypatch):
    monkeypatch.setenv("OPTLAB_CACHE", str(package / "launch.c"))
    assert build.find_library().optlab_fingerprint() == build.fingerprint()


def test_failures_name_their_cause_and_leave_nothing(package, monkeypatch):
    (package / "launch.c").write_text("#error out of cheese")
    with pytest.raises(build.BuildError, match="out of cheese"):
        build.find_library()
    assert cached() == []
    monkeypatch.setenv("CC", "no-such-compiler -O1")
    with pytest.raises(build.BuildError, match=r"no-such-compiler.*install GCC"):
        build.find_library()


@pytest.mark.slow
def test_gcc_and_clang_give_the_same_bits_on_x86_and_arm(tmp_path):
    """checksum.c runs every rule and format with every instruction set that the machine has."""
    machines = [
        ([require_program("gcc"), "-fsanitize=address"], []),
        ([require_program("clang")], []),
        ([require_program("aarch64-linux-gnu-gcc"), "-static"], [require_program("qemu-aarch64")]),
    ]
    sums = []
    for compiler, emulator in machines:
        sources = [*build.SOURCES, Path(__file__).with_name("checksum.c")]
        program = tmp_path / "checksum"
        flags = [*build.compile_flags(), "-Wall", "-Werror", f"-I{build.FOLDER}", "-o", program]
        subprocess.run([*compiler, *flags, *sources, *build.LINK_FLAGS], check=True)
        sums += subprocess.check_output([*emulator, program], text=True).split()
    assert len(sums) >= 3
    assert len(set(sums)) == 1, sums
