"""Archives, on disk and in S3, and the cache that they are unpacked into."""

import io
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

import boto3
import pytest
from botocore.config import Config
from moto.server import ThreadedMotoServer

from sagetext.contract.errors import SagetextError
from sagetext.models.cache import cached_folder
from sagetext.models.checksums import CHECKSUMS
from sagetext.models.fetch import fetch_model
from sagetext.models.fingerprint import content_hash
from sagetext.models.folder import check_folder
from sagetext.models.pins import current_pin, pinned
from sagetext.models.s3 import S3UnreachableError
from sagetext.models.source import ArchiveSource, S3Source
from tests.fixtures.models import edit_json, pack

pytestmark = pytest.mark.usefixtures("empty_cache")


def archive_of(path, *members):
    with tarfile.open(path, "w:gz") as tar:
        for name, link in members:
            member = tarfile.TarInfo(name)
            if link:
                member.type, member.linkname = tarfile.SYMTYPE, link
            tar.addfile(member, io.BytesIO())
    return ArchiveSource(path)


def test_training_state_is_neither_unpacked_nor_listed(small_folder, tmp_path):
    (small_folder / "optimizer.pt").write_bytes(b"state")
    (small_folder / "._config.json").write_bytes(b"\x00\x05\x16\x07")
    files = fetch_model(ArchiveSource(pack(small_folder, tmp_path / "model.tar.gz", "model")))
    assert content_hash(files) == content_hash(check_folder(small_folder))
    assert (files.folder / "optimizer.pt").stat().st_size == 0


def test_links_within_the_archive_are_followed(small_folder, tmp_path):
    expected = content_hash(check_folder(small_folder))
    (small_folder / "model.safetensors").rename(small_folder / "blob")
    (small_folder / "model.safetensors").symlink_to("blob")
    files = fetch_model(ArchiveSource(pack(small_folder, tmp_path / "model.tar.gz")))
    assert content_hash(files) == expected


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("../../../outside/config.json", None)], "points outside it"),
        ([("..\\..\\..\\outside\\config.json", None)], "points outside it"),
        ([("{outside}/config.json", None)], "points outside it"),
        ([("model", "{outside}"), ("model/config.json", None)], "cannot be unpacked"),
        ([("config.json", "{outside}/private")], "is a link or a device"),
        ([("config.json", "config.json")], "is a link or a device"),
        ([("a/gpt2.gguf", None)], "model.tar.gz is a GGUF file"),
        ([("a/model.safetensors", None)], "model.tar.gz/a has weights but no config.json"),
    ],
)
def test_bad_members_are_refused_and_nothing_lands_outside(members, message, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "private").write_text("{}")
    filled = [[part and part.format(outside=outside) for part in member] for member in members]
    with pytest.raises(SagetextError, match=message):
        fetch_model(archive_of(tmp_path / "model.tar.gz", *filled))
    assert [path.name for path in outside.iterdir()] == ["private"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: data[:200_000] + bytes(4) + data[200_004:],
        lambda data: b"PK\x03\x04",
    ],
)
def test_a_damaged_archive_leaves_no_cache(damage, small_folder, tmp_path, empty_cache):
    archive = pack(small_folder, tmp_path / "model.tar.gz")
    archive.write_bytes(damage(archive.read_bytes()))
    with pytest.raises(SagetextError, match="truncated, damaged or not a tar archive"):
        fetch_model(ArchiveSource(archive))
    assert not [path for path in (empty_cache / "unpacked").iterdir() if path.is_dir()]


def test_work_that_was_killed_is_done_again(tmp_path):
    script = (
        "import os, pathlib, sys; from sagetext.models.cache import cached_folder\n"
        "cached_folder(pathlib.Path(sys.argv[1]), lambda out: [(out / 'a').touch(), os._exit(9)])"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "entry"]).returncode == 9
    folder = cached_folder(tmp_path / "entry", lambda out: (out / "whole").touch())
    assert sorted(path.name for path in folder.iterdir()) == [CHECKSUMS, "whole"]


def test_work_asked_for_twice_at_once_is_done_once(tmp_path):
    fills = []

    def fill(out):
        fills.append(out)
        time.sleep(0.2)
        (out / "whole").touch()

    def whole(_):
        return (cached_folder(tmp_path / "entry", fill) / "whole").exists()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(whole, range(4))) == [True] * 4
    assert len(fills) == 1


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    for bucket in ("models-plain", "models-versioned"):
        client.create_bucket(Bucket=bucket)
    client.put_bucket_versioning(
        Bucket="models-versioned", VersioningConfiguration={"Status": "Enabled"}
    )
    yield client
    server.stop()


def upload_twice(s3, source, folder):
    """Returns the source as it was pinned between the two uploads."""
    pins = []
    for step in (1, 2):
        edit_json(folder / "config.json", step=step)
        body = pack(folder, folder.with_name("model.tar.gz")).read_bytes()
        s3.put_object(Bucket=source.bucket, Key=source.key, Body=body)
        pins.append(current_pin(source, s3))
    assert pins[0] != pins[1]
    assert fetch_model(source, s3_client=s3).config["step"] == 2
    return pinned(source, pins[0])


def test_a_pinned_version_outlives_a_new_upload(s3, small_folder):
    first = upload_twice(s3, S3Source("models-versioned", "job/model.tar.gz"), small_folder)
    assert fetch_model(first, s3_client=s3).config["step"] == 1
    # From the cache now: the default client of the tests reaches nothing.
    assert fetch_model(first).config["step"] == 1


def test_without_versions_a_replaced_object_is_refused(s3, small_folder):
    first = upload_twice(s3, S3Source("models-plain", "job/model.tar.gz"), small_folder)
    with pytest.raises(SagetextError, match="has been replaced since it was pinned"):
        fetch_model(first, s3_client=s3)


def test_an_s3_that_does_not_answer_is_told_from_a_missing_object():
    with pytest.raises(S3UnreachableError, match="Check your AWS credentials and the network"):
        client = boto3.client("s3", config=Config(retries={"total_max_attempts": 1}))
        current_pin(S3Source("models-plain", "model.tar.gz"), client)


def test_a_missing_object(s3):
    with pytest.raises(SagetextError, match=r"^s3://models-plain/gone\.tar\.gz does not exist"):
        fetch_model(S3Source("models-plain", "gone.tar.gz"), s3_client=s3)
