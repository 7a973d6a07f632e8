import json

import pytest
from typer.testing import CliRunner

from sagetext.cli import build_app
from sagetext.contract.errors import SagetextError
from sagetext.host.paths import APP_FILES
from sagetext.starter.files import requirement


def init(folder):
    return CliRunner().invoke(build_app(("init",)), ["init", str(folder)])


def test_the_app_is_the_one_in_the_repository(tmp_path):
    folder = tmp_path / "new" / "my app"
    assert init(folder).exit_code == 0
    workflows = [path.relative_to(APP_FILES) for path in APP_FILES.glob(".github/workflows/*")]
    assert workflows
    for name in ("app.py", "cdk.json", "sagetext.toml", "stacks/deployment.py", *workflows):
        assert (folder / name).read_bytes() == (APP_FILES / name).read_bytes()


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "sagetext.toml").write_text('name = "mine"')
    (tmp_path / "app.py").symlink_to(tmp_path / "elsewhere.py")

    result = init(tmp_path)

    assert (tmp_path / "sagetext.toml").read_text() == 'name = "mine"'
    assert not (tmp_path / "elsewhere.py").exists()
    assert "sagetext.toml, which differs" in result.stderr
    assert (tmp_path / "cdk.json").is_file()
    assert init(tmp_path).stdout == ""


def test_a_file_in_place_of_the_folder_is_explained(tmp_path):
    (tmp_path / "taken").touch()
    error = init(tmp_path / "taken").exception
    assert isinstance(error, SagetextError)
    assert "Choose another folder" in str(error)


@pytest.mark.parametrize(
    ("origin", "lines"),
    [
        (
            {"url": "https://example.com/st", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            ["sagetext @ git+https://example.com/st@abc"],
        ),
        ({"url": "file:///wheels/sagetext.whl"}, ["sagetext @ file:///wheels/sagetext.whl"]),
        (None, []),
    ],
)
def test_the_requirement_names_where_sagetext_came_from(origin, lines):
    written = requirement(origin and json.dumps(origin))
    assert [line for line in written.splitlines() if not line.startswith("#")] == lines
