import json

from sagetext.contract.logs import FORMAT_VARIABLE, LEVEL_VARIABLE, log


def test_a_line_is_json_by_default(capsys):
    log("request", route="a\nb")
    assert json.loads(capsys.readouterr().err) == {
        "level": "INFO",
        "event": "request",
        "route": "a\nb",
    }


def test_in_text_no_value_starts_a_line_or_reaches_the_terminal_raw(capsys, monkeypatch):
    monkeypatch.setenv(FORMAT_VARIABLE, "text")
    log("failure", level="ERROR", status=500, ms=None, reason="a\nb", traceback="one\n\x1b[2J\n")
    assert capsys.readouterr().err.splitlines() == [
        'error: failure status=500 reason="a\\nb"',
        "    one",
        "    '\\x1b[2J'",
    ]


def test_the_level_leaves_out_only_routine_lines(capsys, monkeypatch):
    monkeypatch.setenv(LEVEL_VARIABLE, "WARNING")
    log("ready")
    log("retry", level="WARNING")
    assert json.loads(capsys.readouterr().err)["event"] == "retry"
