"""Finding and building the C library. Quick tests swap the kernels for a one-line source."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.programs import not_installed, require_program

from optlab.optim.fused.cpu import build
from optlab.optim.fused.cpu.backend import instruction_sets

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


def checksums(folder, compiler, sources=build.SOURCES, emulator=()):
    """checksum.c runs every rule and format with every instruction set that the machine has."""
    program = folder / "checksum"
    flags = [*build.compile_flags(), "-Wall", "-Werror", f"-I{build.FOLDER}", "-o", program]
    sources = [*sources, Path(__file__).with_name("checksum.c")]
    subprocess.run([compiler[0], *flags, *compiler[1:], *sources, *build.LINK_FLAGS], check=True)
    return subprocess.check_output([*emulator, program], text=True).split()


@pytest.mark.slow
def test_gcc_and_clang_give_the_same_bits_on_x86_and_arm(tmp_path):
    gcc, clang, arm, qemu = map(
        require_program, ["gcc", "clang", "aarch64-linux-gnu-gcc", "qemu-aarch64"]
    )
    sums = checksums(tmp_path, [gcc, "-fsanitize=address"]) + checksums(tmp_path, [clang])
    sums += checksums(tmp_path, [arm, "-static"], emulator=[qemu])
    assert len(sums) >= 3
    assert len(set(sums)) == 1, sums


@pytest.mark.slow
def test_the_avx512_loop_gives_the_same_bits_on_emulated_instructions(tmp_path):
    if "avx2" not in instruction_sets():
        pytest.skip("the emulation needs AVX2")
    if not Path("/usr/include/simde").is_dir():
        not_installed("libsimde-dev")
    sources = [each for each in build.SOURCES if each.stem in ("launch", "portable", "avx2")]
    sources.append(Path(__file__).with_name("emulated_avx512.c"))
    flags = ["-O1", "-mavx2", "-mfma", "-mf16c", "-w", "-D__builtin_cpu_supports(x)=1"]
    portable, avx2, avx512 = checksums(tmp_path, [require_program("gcc"), *flags], sources)
    assert portable == avx2 == avx512
