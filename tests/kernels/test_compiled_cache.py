"""Each `CpuLibrary` here stands for one start of the program."""

import os

import pytest

from replaycert.engine.known_answers import KNOWN_ANSWERS, answers
from replaycert.kernels import disk_cache
from replaycert.kernels.cpu import compiler
from replaycert.kernels.cpu.library import CpuLibrary


@pytest.fixture(scope="module")
def code(library):
    """Compiling takes seconds, so this process's code stands in for it."""
    read, found = disk_cache.read, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk_cache, "read", lambda *key: found.append(read(*key)) or found[-1])
        CpuLibrary(library.target)
    return found[0] or compiler._compile(library.target)


@pytest.fixture
def folder(code, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "replaycert"


@pytest.fixture
def compiles(library, code, folder, monkeypatch):
    """Start, check the kernels, and say whether that compiled them."""

    def start(target=library.target):
        compiled = []
        monkeypatch.setattr(compiler, "_compile", lambda target: compiled.append(target) or code)
        assert answers(CpuLibrary(target)) == KNOWN_ANSWERS
        return bool(compiled)

    return start


def test_a_second_start_does_not_compile(compiles, folder):
    assert [compiles(), compiles()] == [True, False]
    [file] = folder.iterdir()
    assert not (file.stat().st_mode | folder.stat().st_mode) & 0o077


DAMAGE = {
    "empty": lambda file: file.write_bytes(b""),
    "torn": lambda file: file.write_bytes(file.read_bytes()[:-100]),
    "zeros at the end": lambda file: file.write_bytes(file.read_bytes()[:-4096] + bytes(4096)),
    "group-writable": lambda file: file.chmod(0o660),
    "world-writable": lambda file: file.chmod(0o606),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_file_that_cannot_be_trusted_is_made_again(damage, compiles, folder):
    compiles()
    [file] = folder.iterdir()
    DAMAGE[damage](file)
    assert [compiles(), compiles()] == [True, False]


def test_another_users_file_is_not_run(compiles, folder, monkeypatch):
    compiles()
    [file] = folder.iterdir()
    if os.getuid() == 0:
        os.chown(file, 12345, -1)
    else:
        monkeypatch.setattr(os, "getuid", lambda: file.stat().st_uid + 1)
    assert compiles()


def test_with_no_folder_to_write_to_each_start_compiles(compiles, folder):
    folder.write_text("in the way, even of root")
    assert [compiles(), compiles()] == [True, True]


def test_a_file_that_cannot_be_replaced_is_survived(compiles, folder):
    compiles()
    [file] = folder.iterdir()
    file.unlink()
    file.mkdir()
    assert compiles()


def test_a_full_folder_loses_what_has_gone_unused_longest(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 3500)
    for key in range(3):
        disk_cache.write("program", key, bytes(1000))
        os.utime(disk_cache._path("program", key), (key, key))
    foreign = folder / "notes"
    foreign.write_bytes(bytes(5000))
    disk_cache.read("program", 0)
    disk_cache.write("program", 3, bytes(1000))
    assert [key for key in range(4) if disk_cache.read("program", key)] == [0, 2, 3]
    assert foreign.exists()


def test_code_for_one_cpu_is_not_taken_for_anothers(compiles, library):
    other = library.target._replace(features="-fma")
    assert [compiles(), compiles(other), compiles()] == [True, True, False]
