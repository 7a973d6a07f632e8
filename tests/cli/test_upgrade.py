"""`sagetext init --upgrade`."""

import json
import shutil

import pytest

from sagetext.host.paths import APP_FILES
from sagetext.settings.file import load_settings
from sagetext.starter import files, upgrade
from sagetext.starter.files import REQUIREMENTS_ADVICE
from sagetext.starter.folder import RECORD
from tests.cli.test_init import init


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def append(path, text):
    path.write_bytes(path.read_bytes() + text.encode())


@pytest.fixture
def fresh(tmp_path):
    init(tmp_path / "fresh")
    return tmp_path / "fresh"


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_an_unedited_released_app_becomes_a_new_one(released_app, fresh, newline):
    for name, data in contents(released_app).items():
        (released_app / name).write_bytes(data.replace(b"\n", newline))
    settings = load_settings(released_app / "sagetext.toml")

    result = init(released_app, "--upgrade")

    assert (result.exit_code, result.stdout) == (0, "")
    after = {name: data.replace(b"\r\n", b"\n") for name, data in contents(released_app).items()}
    expected = contents(fresh)
    assert after.keys() == expected.keys()
    assert {name for name in after if after[name] != expected[name]} <= {"sagetext.toml", RECORD}
    assert after["sagetext.toml"].startswith(b"#:schema ")
    assert load_settings(released_app / "sagetext.toml") == settings
    assert "up to date" in init(released_app, "--upgrade").stderr


def test_an_edited_file_is_kept_and_shown_as_a_diff(released_app, fresh):
    append(released_app / "stacks/api.py", "# Our firewall.\n")
    append(released_app / "sagetext.toml", "threads = 2\n")
    append(released_app / "stacks/launch.js", "// Ours.\n")
    shutil.rmtree(released_app / ".github")
    before = contents(released_app)

    result = init(released_app, "--upgrade")

    after = contents(released_app)
    for name in ("stacks/api.py", "sagetext.toml", "stacks/launch.js"):
        assert after[name] == before[name]
    assert after["stacks/image.py"] == contents(fresh)["stacks/image.py"]
    assert not (released_app / ".github").exists()
    assert "-# Our firewall." in result.stdout
    assert "+#:schema" in result.stdout
    # The starter's launch.js has not changed, so there is nothing in it to take over.
    assert "launch.js" not in result.stdout

    assert "move yours out of the app" in result.stderr
    (released_app / "stacks/api.py").unlink()
    init(released_app, "--upgrade")
    assert contents(released_app)["stacks/api.py"] == contents(fresh)["stacks/api.py"]


@pytest.mark.parametrize("edited", ["app.py", "stacks/synthesis.py"])
def test_an_edit_that_needs_the_old_layout_holds_back_all_the_python(released_app, fresh, edited):
    def python(folder):
        return {name: data for name, data in contents(folder).items() if name.endswith(".py")}

    append(released_app / edited, "# Ours.\n")
    before = python(released_app)
    assert f"Move {released_app / edited} out" in str(init(released_app, "--upgrade").exception)
    assert python(released_app) == before

    (released_app / edited).unlink()
    assert init(released_app, "--upgrade").exit_code == 0
    assert python(released_app) == python(fresh)


def test_a_later_version_recognises_the_files_of_this_one(fresh, monkeypatch):
    append(fresh / "stacks/api.py", "# Ours.\n")
    later = {name: f"{text}# Later.\n" for name, text in files.starter_files().items()}
    later["stacks/new.py"] = later.pop("stacks/ci.py")
    monkeypatch.setattr(upgrade, "starter_files", lambda: dict(later))
    before = contents(fresh)

    result = upgrade.upgrade_app(fresh)

    assert (list(result.diffs), result.removed) == (
        [fresh / "stacks/api.py"],
        [fresh / "stacks/ci.py"],
    )
    after = contents(fresh)
    for name, text in later.items():
        kept = name in ("stacks/api.py", "sagetext.toml")
        assert after[name] == (before[name] if kept else text.encode()), name


@pytest.mark.parametrize(
    ("old", "replaced"),
    [
        ("sagetext @ file:///wheels/sagetext.whl", True),
        (f"sagetext @ git+https://example.com/st@{'a' * 40}", True),
        (f"sagetext @ git+https://example.com/our-fork@{'a' * 40}", False),
        ("sagetext @ file:///wheels/sagetext.whl\ncdk-nag", False),
    ],
)
def test_the_workflows_get_the_new_version(released_app, monkeypatch, old, replaced):
    origin = {"url": "https://example.com/st", "vcs_info": {"vcs": "git", "commit_id": "b" * 40}}
    monkeypatch.setattr(files, "_origin", lambda: json.dumps(origin))
    (released_app / "requirements.txt").write_text(f"{REQUIREMENTS_ADVICE}{old}\n")
    result = init(released_app, "--upgrade")
    assert ("b" * 40 in (released_app / "requirements.txt").read_text()) == replaced
    assert ("b" * 40 in result.stdout) != replaced


@pytest.mark.parametrize(
    ("record", "fix"),
    [
        ({"version": 2}, "Upgrade sagetext first"),
        ({"version": 1}, "Restore it from git"),
        ({"version": 1, "files": {"../other.txt": "0"}}, "Restore it from git"),
    ],
)
def test_a_record_that_cannot_be_used_changes_nothing(released_app, record, fix):
    (released_app / RECORD).write_text(json.dumps(record))
    before = contents(released_app)
    assert fix in str(init(released_app, "--upgrade").exception)
    assert contents(released_app) == before


def test_sagetexts_own_source_is_refused():
    assert "git pull" in str(init(APP_FILES, "--upgrade").exception)
