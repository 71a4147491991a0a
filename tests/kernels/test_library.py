"""Building and caching the C++ library. One test builds a real, tiny one, and the rest copy it."""

import ctypes
import os
import shlex
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sapwood.kernels.cpu import library

pytestmark = pytest.mark.skipif(library.library() is None, reason="no C++ compiler with OpenMP")
SOURCE = 'extern "C" int answer() { return 42; }\n'
load = library.library.__wrapped__


@pytest.fixture(scope="module")
def binary(tmp_path_factory):
    """Built through a wrapper, as with `CXX="ccache g++"`."""
    folder = tmp_path_factory.mktemp("build")
    (folder / "answer.cpp").write_text(SOURCE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", shlex.join(["env", *library._compiler()]))
        patch.setenv("XDG_CACHE_HOME", str(folder))
        patch.setattr(library, "_SOURCES", folder)
        return library._built()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    (tmp_path / "answer.cpp").write_text(SOURCE)
    monkeypatch.setattr(library, "_SOURCES", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "sapwood"


@pytest.fixture
def builds(cache, binary, monkeypatch):
    """The commands of the builds so far, each of which only copies `binary`."""
    commands = []

    def run(command):
        if "-o" in command:
            commands.append(command)
            shutil.copy(binary, command[command.index("-o") + 1])
        return b""

    monkeypatch.setattr(library, "_run", run)
    return commands


def test_the_compiler_may_be_a_command_of_several_words(binary):
    assert ctypes.CDLL(str(binary)).answer() == 42


def test_the_compiler_may_be_a_path_with_spaces(tmp_path, monkeypatch):
    program = tmp_path / "my compiler"
    program.touch(0o755)
    monkeypatch.setenv("CXX", str(program))
    assert library._compiler() == [str(program)]


def test_a_whole_library_is_built_once(builds):
    assert library._built() == library._built()
    assert len(builds) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-1],
        lambda data: data[:4096] + bytes([data[4096] ^ 1]) + data[4097:],
    ],
    ids=["empty", "half", "one byte short", "one bit wrong"],
)
def test_a_damaged_library_is_built_again(builds, binary, damage):
    path = library._built()
    path.write_bytes(damage(path.read_bytes()))
    assert library._built().read_bytes() == binary.read_bytes()
    assert load().answer() == 42
    assert len(builds) == 2


def test_other_flags_or_other_code_get_their_own_library(builds, cache, monkeypatch):
    paths = {library._built()}
    monkeypatch.setattr(library, "_FLAGS", [*library._FLAGS, "-fno-unroll-loops"])
    paths.add(library._built())
    monkeypatch.setenv("CXX", "c++ -ffp-contract=off")
    paths.add(library._built())
    (cache.parent / "answer.cpp").write_text(SOURCE + "\n")
    paths.add(library._built())
    assert len(paths) == len(builds) == 4


def test_a_failed_build_shows_the_compilers_message(cache, caplog):
    (cache.parent / "answer.cpp").write_text("#error the roof is missing\n")
    assert load() is None
    assert "the roof is missing" in caplog.text
    assert not list(cache.glob("*"))


@pytest.mark.parametrize(("compiler", "cause"), [("./absent", "./absent"), ('"g++', "quotation")])
def test_without_a_compiler_there_is_one_warning_and_no_library(cache, monkeypatch, caplog, compiler, cause):
    monkeypatch.setenv("CXX", compiler)
    assert load() is None
    assert caplog.text.count("C++ compiler") == 1
    assert cause in caplog.text


def test_a_cache_that_cannot_be_written_still_gives_the_kernels(builds, cache, caplog, monkeypatch):
    cache.touch()  # a file in the folder's place stops even root
    monkeypatch.setattr(tempfile, "tempdir", str(cache.parent))
    assert load().answer() == 42
    assert "XDG_CACHE_HOME" in caplog.text


def test_several_may_build_at_once(builds, cache, monkeypatch):
    """Builders share nothing but the folder, so threads stand for ranks too."""
    barrier, replace = threading.Barrier(4, timeout=60), os.replace

    def replace_together(source, target):
        barrier.wait()
        replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_together)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: load().answer(), range(4))) == [42] * 4
    assert len(builds) == 4
    assert list(cache.iterdir()) == [library._built()]
