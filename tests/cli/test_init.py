import json
import re
import shlex

import pytest
import typer
from typer.testing import CliRunner

from sagetext.cli import COMMANDS, build_app
from sagetext.contract.errors import SagetextError
from sagetext.host.paths import APP_FILES
from sagetext.settings.file import load_settings
from sagetext.starter.files import requirement


def init(folder, *options):
    return CliRunner().invoke(build_app(("init",)), ["init", str(folder), *options])


def test_the_app_is_the_one_in_the_repository(tmp_path):
    folder = tmp_path / "new" / "my app"
    assert init(folder).exit_code == 0
    workflows = [path.relative_to(APP_FILES) for path in APP_FILES.glob(".github/workflows/*")]
    assert workflows
    for name in ("app.py", "cdk.json", "sagetext.toml", "stacks/deployment.py", *workflows):
        assert (folder / name).read_bytes() == (APP_FILES / name).read_bytes()


def test_the_name_reaches_every_environment_and_the_schema_is_there(tmp_path):
    assert init(tmp_path, "--name", "Writer").exit_code == 0
    path = tmp_path / "sagetext.toml"
    assert load_settings(path).name == "writer"
    assert load_settings(path, {"env": "prod"}).name == "writer-prod"
    schema = path.read_text().splitlines()[0].removeprefix("#:schema ")
    assert (tmp_path / schema).read_bytes() == (APP_FILES / schema).read_bytes()
    assert init(tmp_path, "--name", "writer").exit_code == 0
    assert "Set name in that file" in str(init(tmp_path, "--name", "other").exception)


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        (["--name", 'a"\nauth = "none'], "single hyphens"),
        (["--name", ""], "single hyphens"),
        (["--name", "a" * 36], "no room for -prod"),
        (["--name", "writer", "--upgrade"], "set name in sagetext.toml"),
        (["--upgrade"], "There is no app in"),
    ],
)
def test_bad_options_write_nothing(tmp_path, options, fix):
    assert fix in str(init(tmp_path, *options).exception)
    assert not any(tmp_path.iterdir())


def test_the_readme_and_the_next_steps_give_only_real_commands(tmp_path):
    text = init(tmp_path).stderr + (tmp_path / "README.md").read_text("utf-8")
    lines = re.findall(r"^ *sagetext (.*)", text, re.MULTILINE)
    assert len(lines) >= 7
    commands = typer.main.get_command(build_app(COMMANDS)).commands
    for line in lines:
        name, *arguments = shlex.split(line, comments=True)
        commands[name].make_context(name, arguments)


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
