"""docs/tutorial.md from its second step on, by its own commands. test_install.py has the first."""

import re
import shlex
import subprocess
import sys

from sagetext.starter.create import create_app
from tests.emulator.deployment import Deployment
from tests.fixtures.tools import ROOT

PAGE = (ROOT / "docs" / "tutorial.md").read_text("utf-8")
LOCAL_URL = "http://127.0.0.1:8000/stage"


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_a_fine_tune_reaches_a_url_and_leaves_no_bill(cloud, tmp_path):
    before = cloud.inventory()
    create_app(tmp_path, "shop")
    shop = Deployment(cloud, tmp_path, name="shop", threads=1)
    shop.run_app_py()
    (script,), (setting,) = blocks("python"), blocks("toml")
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    settings = tmp_path / "sagetext.toml"
    settings.write_text(re.sub(r"(?m)^model = .*\n", setting, settings.read_text()))
    steps = re.findall(r"(?m)^\$ sagetext (.*)\n((?:[^$].*\n)*)", "".join(blocks("console")))
    at_home, deploy, generate, verify, teardown = steps

    def run(step, *more):
        """Each line that the page shows is printed, where `...` stands for any text."""
        command, shown = step
        done = shop.sagetext(*shlex.split(command), *more)
        printed = done.stderr + done.stdout
        for line in shown.splitlines():
            assert re.search(".*".join(map(re.escape, line.split("..."))), printed), printed

    local = [sys.executable, "-m", "sagetext", "local", "--port", "0"]
    with subprocess.Popen(local, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            run((at_home[0].replace(LOCAL_URL, url), at_home[1]))
        finally:
            server.terminate()

    # A stack's own URL is at amazonaws.com, so each command is given the emulator's.
    run(deploy, "--no-wait")
    deployed = ("--url", shop.url, "--api-key", shop.key)
    run(generate, *deployed)
    run(verify, *deployed)
    run(teardown, "--yes")
    assert cloud.inventory() == before
