"""Dotted `-c` keys, and keys that nothing reads."""

import pytest

from sagetext.contract.errors import SagetextError
from sagetext.settings.file import load_settings, warn_once

FILE = """
tags = {team = "search"}
keys = {Bob = {rate = 2, daily_quota = 9}, ann = {}}
[env.dev]
expires_after = "1h"
keys = {eve = {rate = 1}}
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "sagetext.toml").write_text(FILE)
    return tmp_path / "sagetext.toml"


def keys(settings):
    return {name: key.model_dump(exclude_defaults=True) for name, key in settings.keys.items()}


@pytest.mark.parametrize(
    ("context", "expected"),
    [
        ({"keys.bob.daily_quota": "5"}, {"bob": {"rate": 2, "daily_quota": 5}, "ann": {}}),
        ({"keys.BOB.daily_quota": ""}, {"bob": {"rate": 2}, "ann": {}}),
        ({"keys.bob": "{version = 2}"}, {"bob": {"version": 2}, "ann": {}}),
        ({"keys.bob.rate": "3", "keys.bob": "{}"}, {"bob": {"rate": 3}, "ann": {}}),
        ({"keys.a.rate": "3", "keys": "a,b"}, {"a": {"rate": 3}, "b": {}}),
        ({"keys.new.rate": "3", "env": "dev"}, {"eve": {"rate": 1}, "new": {"rate": 3}}),
    ],
)
def test_a_dotted_key_changes_one_entry(path, context, expected):
    assert keys(load_settings(path, context)) == expected


def test_a_new_key_joins_the_default_one_and_does_not_change_the_defaults():
    settings = load_settings(None, {"keys.bob.daily_quota": "5"})
    assert keys(settings) == {"default": {}, "bob": {"daily_quota": 5}}
    assert keys(load_settings(None)) == {"default": {}}


def test_a_tags_name_may_hold_dots_and_colons(path):
    settings = load_settings(path, {"tags.example.com/owner": "data", "tags.cost:centre": "7"})
    assert settings.tags == {"team": "search", "example.com/owner": "data", "cost:centre": "7"}


def test_cdk_json_may_hold_a_dotted_key(path):
    path.with_name("cdk.json").write_text('{"context": {"keys.ann.rate": 4}}')
    assert load_settings(path).keys["ann"].rate == 4


@pytest.mark.parametrize(
    ("key", "value", "fix"),
    [
        ("keys.bob.daily_qouta", "5", "Did you mean 'daily_quota'"),
        ("key.bob.rate", "5", "Did you mean 'keys.bob.rate'"),
        ("keys.bob.rate", "fast", "Setting 'keys.Bob.rate'"),
        ("keys.bob.version", "", "Setting 'keys.Bob.version'"),
        ("keys.bob.rate.max", "5", "Write -c keys.bob.rate=VALUE"),
        ("keys.bob", "5", "needs a table"),
        ("keys.bob", "", "needs a table"),
        ("keys.bob", "{rate = }", "Check its quotes"),
        ("keys.bob", "{rat = 1}", "Did you mean 'rate'"),
        ("keys..rate", "5", "single hyphens"),
        ("tags.", "a", "AWS refuses the tag"),
        ("timeout.seconds", "5", "Write -c timeout=VALUE"),
        ("cors_origins.0", "*", "Write -c cors_origins=VALUE"),
        ("env.dev.timeout", "5", "-c env=NAME"),
    ],
)
def test_a_bad_dotted_key_gets_one_line_with_the_fix(path, key, value, fix):
    with pytest.raises(SagetextError) as refusal:
        load_settings(path, {key: value})
    (line,) = str(refusal.value).splitlines()
    assert fix in line


def test_only_a_key_that_nothing_reads_gets_a_warning(path, capsys):
    warn_once.cache_clear()
    path.with_name("cdk.json").write_text('{"context": {"vpc": "saved"}}')
    read = ["ci", "myteam:owner", "@aws-cdk/core:x", "cli-telemetry", "threads", "tags.a", "vpc"]
    for _ in range(2):
        load_settings(path, dict.fromkeys([*read, "canary_percent"], "10"))
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("warning: -c 'canary_percent' is not a setting, and nothing")
