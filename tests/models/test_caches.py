"""A damaged cache repairs itself, and any other damaged folder is refused."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zlib
from contextlib import closing
from pathlib import Path

import pytest

from sagetext.contract.errors import SagetextError
from sagetext.contract.sampling import Sampling
from sagetext.engine import prepare
from sagetext.engine.engine import Engine
from sagetext.engine.prepare import prepare_cached, prepare_model
from sagetext.engine.prepared import MANIFEST, PreparedModel
from sagetext.engine.requests import EngineOptions
from sagetext.host import code_digest
from sagetext.host.atomic import write_atomically
from sagetext.host.paths import PACKAGE
from sagetext.models import checksums, fetch
from sagetext.models.cache import cached_folder
from sagetext.models.fetch import fetch_model
from sagetext.models.fingerprint import content_hash
from sagetext.models.folder import check_folder
from sagetext.models.sources.address import ArchiveSource
from tests.engine.calls import ask, ids_of
from tests.fixtures.models import edit_json, pack

pytestmark = pytest.mark.usefixtures("empty_cache")

RELEASED = Path(__file__).with_name("format_2")


def zero_part(path):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(bytes(4096))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


DAMAGE = {
    "zeroed": lambda folder: zero_part(folder / "float.data"),
    "halved": lambda folder: halve(folder / "float.data"),
    "missing": lambda folder: (folder / "embeddings.npy").unlink(),
    "empty manifest": lambda folder: (folder / MANIFEST).write_bytes(b""),
    "changed manifest": lambda folder: edit_json(folder / MANIFEST, eos_ids=[3]),
    "no checksums": lambda folder: (folder / checksums.CHECKSUMS).unlink(),
}


@pytest.fixture(scope="module")
def prepared(small_original, tmp_path_factory):
    out = tmp_path_factory.mktemp("prepared")
    return prepare_model(check_folder(small_original), out, precision="exact").folder


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_prepared_folder_is_refused(prepared, tmp_path, damage):
    DAMAGE[damage](shutil.copytree(prepared, tmp_path / "copy"))
    with pytest.raises(SagetextError, match="Prepare the model again"):
        Engine.load(tmp_path / "copy")


def test_a_damaged_cache_is_repaired_with_one_line(small_original, capsys):
    files = check_folder(small_original)
    model = prepare_cached(files, precision="exact")
    weights = (model.folder / "float.data").read_bytes()
    for damage in ("zeroed", "halved", "empty manifest"):
        DAMAGE[damage](model.folder)
        assert PreparedModel.open(prepare_cached(files, precision="exact").folder) == model
        assert (model.folder / "float.data").read_bytes() == weights
        assert capsys.readouterr().err.count("Repairing the cache") == 1


def test_a_folder_that_an_earlier_release_sealed_is_sound(tmp_path):
    content = bytes(range(256)) * 5000
    (tmp_path / "weights").write_bytes(content)
    record = {"version": 1, "files": {"weights": [len(content), zlib.crc32(content)]}}
    (tmp_path / checksums.CHECKSUMS).write_text(json.dumps(record))
    assert checksums.find_damage(tmp_path) is None


def test_damage_is_found_in_every_part_of_a_large_file(tmp_path):
    size = (32 << 20) + 5
    with (tmp_path / "large").open("w+b", buffering=0) as file:
        file.truncate(size)
        checksums.seal(tmp_path)
        for at in (0, size - 6, size - 1):
            assert checksums.find_damage(tmp_path) is None
            os.pwrite(file.fileno(), b"\1", at)
            assert checksums.find_damage(tmp_path) == "large has changed since it was written"
            os.pwrite(file.fileno(), b"\0", at)


def test_a_cut_unpacked_copy_does_not_blame_the_archive(small_folder, tmp_path, capsys):
    source = ArchiveSource(pack(small_folder, tmp_path / "model.tar.gz"))
    halve(fetch_model(source).weights[0])
    assert content_hash(fetch_model(source)) == content_hash(check_folder(small_folder))
    assert capsys.readouterr().err.count("Repairing the cache") == 1


def test_only_a_change_to_the_preparing_code_prepares_again(small_original, tmp_path, monkeypatch):
    package = shutil.copytree(PACKAGE, tmp_path / "code", ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(code_digest, "PACKAGE", package)
    files = check_folder(small_original)

    def prepared_after_editing(*names):
        for name in names:
            (package / name).write_bytes((package / name).read_bytes() + b"\n")
        return prepare_cached(files, precision="exact").folder

    first = prepared_after_editing()
    serving = (
        "engine/engine.py",
        "engine/tuned/runner.py",
        "server/web/app.py",
        "models/sources/hub.py",
    )
    assert prepared_after_editing(*serving) == first
    second = prepared_after_editing("engine/tuned/families/gpt2.py")
    assert len({first, second, prepared_after_editing("models/tokenizing/tokenizer.py")}) == 3


def test_each_pattern_in_a_cache_key_finds_its_code():
    """One that missed a file which has moved would let a stale entry pass for a fresh one."""
    patterns = [*prepare._COMMON_CODE, *prepare._TUNED_CODE, *prepare._TORCH_CODE]
    patterns += [f"models/{module}.py" for modules in fetch._CODE.values() for module in modules]
    assert [pattern for pattern in patterns if not any(PACKAGE.glob(pattern))] == []


def test_the_least_recently_used_entries_go(empty_cache, monkeypatch):
    def entry(name):
        target = empty_cache / "prepared" / name
        return cached_folder(target, lambda out: (out / "data").write_bytes(bytes(1 << 20)))

    (mine := empty_cache / "notes" / "mine").mkdir(parents=True)
    for year, folder in enumerate([mine, *map(entry, "abcd")], 1):
        for path in (folder, *folder.iterdir()):
            os.utime(path, (0, year * 365 * 86400))
    entry("a")
    monkeypatch.setenv("SAGETEXT_CACHE_GIB", str(2.5 / 1024))
    entry("e")
    assert sorted(path.parent.name for path in empty_cache.rglob("data")) == ["a", "d", "e"]
    monkeypatch.setenv("SAGETEXT_CACHE_GIB", "0")
    entry("f")
    assert sorted(path.parent.name for path in empty_cache.rglob("data")) == ["a", "e", "f"]
    assert mine.is_dir()
    monkeypatch.setenv("SAGETEXT_CACHE_GIB", "20GB")
    with pytest.raises(SagetextError, match="Set it to a number of GiB"):
        entry("f")


def test_the_working_folder_can_be_the_output(small_original, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    prepare_model(check_folder(small_original), Path(), precision="exact")
    assert PreparedModel.open(Path()).runner == "tuned"
    assert not list(Path().glob(".*"))


def test_a_cache_that_cannot_be_used_gets_one_line(small_original, empty_cache):
    empty_cache.write_text("A file, since root could read any folder.")
    with pytest.raises(SagetextError, match=r"^Cannot use the cache in .*Set SAGETEXT_CACHE"):
        prepare_cached(check_folder(small_original), precision="exact")


@pytest.mark.parametrize("limit", [1000, 100_000])
def test_a_disk_that_takes_no_more_gets_one_line(small_original, tmp_path, limit):
    script = (
        "import resource, runpy, sys; sys.dont_write_bytecode = True\n"
        f"resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))\n"
        "runpy.run_module('sagetext.server', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, "prepare", small_original, tmp_path / "new" / "out"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.stderr.splitlines()[-1].startswith(f"error: Cannot write {tmp_path}/new/out: ")
    assert "Traceback" not in ended.stderr
    assert not list((tmp_path / "new").iterdir())


def test_the_next_run_clears_what_a_killed_one_left_but_not_a_live_ones(tmp_path):
    script = (
        "import os, pathlib, sys; from sagetext.host.atomic import write_atomically\n"
        "write_atomically(pathlib.Path(sys.argv[1]), lambda out: os.kill(os.getpid(), 9))"
    )
    out = tmp_path / "models" / "b [1]"
    assert subprocess.run([sys.executable, "-c", script, out]).returncode == -9
    assert len(list(out.parent.iterdir())) == 1

    def fill(folder):
        write_atomically(out, lambda _: None)
        (folder / "whole").touch()

    write_atomically(out, fill)
    assert list(out.parent.rglob("*")) == [out, out / "whole"]


@pytest.mark.parametrize(
    ("archive", "name"),
    [
        ("prepared", "onnx"),
        ("prepared", "torch"),
        ("llama", "llama-exact"),
        ("llama", "llama-fast"),
    ],
)
def test_a_folder_in_format_2_opens_and_answers_as_it_did(
    archive, name, tmp_path, empty_cache, capsys
):
    with tarfile.open(RELEASED / f"{archive}.tar.xz") as packed:
        packed.extractall(tmp_path, filter="data")
    before = {path: path.read_bytes() for path in (tmp_path / name).iterdir()}
    assert json.loads(before[tmp_path / name / MANIFEST])["format"] == 2
    for _ in range(2):
        with closing(Engine.load(tmp_path / name, EngineOptions(threads=1))) as engine:
            for answer in json.loads((RELEASED / "answers.json").read_bytes())[name]:
                assert engine.tokenizer.encode(answer["prompt"]).ids == answer["prompt_ids"]
                sampling = Sampling(**answer.get("sampling", {"temperature": 0}))
                request = ask(
                    engine, answer["prompt_ids"], len(answer["ids"]), sampling, ignore_eos=True
                )
                assert ids_of(engine.generate(request)[0]) == answer["ids"]
    assert capsys.readouterr().err.count("Converting") == (name != "torch")
    assert {path: path.read_bytes() for path in (tmp_path / name).iterdir()} == before
