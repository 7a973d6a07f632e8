"""The story in docs/teams.md, by the real commands, in the emulator."""

import json
import shutil
from collections import Counter
from datetime import timedelta

import httpx

from sagetext.lifecycle.names import key_id_output
from tests.emulator.deployment import DOG_REQUEST, Deployment, dog_by_transformers
from tests.fixtures.hub import DOG_PROMPT, DOG_TOKENS
from tests.fixtures.models import make_small, small_model
from tests.fixtures.server import wait_for

SETTINGS = """
name = "shop"
model = "{model}"
threads = 1
rate_limit = 1000
[keys.default]
[keys.alice]
daily_quota = 1000
"""
BOB = "[keys.bob]\n"
CANARY = '[models.v2]\nmodel = "./v2"\ntraffic = {share}\n'
USERS = 100


class Shop(Deployment):
    def __init__(self, cloud, folder):
        super().__init__(cloud, folder, name="shop")
        self.settings = {}
        make_small(folder / "v1")
        # The second version is a chat model, of another family.
        make_small(folder / "v2", model=small_model("llama"))
        template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
        (folder / "v2" / "chat_template.jinja").write_text(template)

    def write(self, model, *tables):
        (self.folder / "sagetext.toml").write_text(SETTINGS.format(model=model) + "".join(tables))

    def ship(self, *flags):
        return " ".join(self.sagetext("deploy", "--yes", "--url", self.url, *flags).stderr.split())

    def json(self, *command):
        return json.loads(self.sagetext(*command, "--json").stdout)

    def key_of(self, name):
        key_id = self.cloud.outputs(self.names.api_stack)[key_id_output(name)]
        return self.cloud.client("apigateway").get_api_key(apiKey=key_id, includeValue=True)[
            "value"
        ]

    def changed_at(self, *stacks):
        found = self.cloud.stacks()
        return [found[name].get("LastUpdatedTime") for name in stacks]


def test_a_team_tries_promotes_rolls_back_and_drops_a_version(cloud, tmp_path):
    before = cloud.inventory()
    shop = Shop(cloud, tmp_path)
    first, second = ([dog_by_transformers(tmp_path / name)] for name in ("v1", "v2"))
    assert first != second
    main_stacks, canary_stacks = shop.names.own_stacks, shop.names.of("v2").own_stacks

    shop.write("./v1", BOB)
    shop.deploy()
    url, alice, bob = shop.url, shop.key_of("alice"), shop.key_of("bob")

    def ask(key=alice, model=None, route="gettext", body=DOG_REQUEST):
        headers = {"x-api-key": key} | ({"x-sagetext-model": model} if model else {})
        return httpx.post(f"{url}/{route}", json=body, headers=headers, timeout=120)

    assert ask().json()["output"] == first

    # A canary, which leaves the main model alone.
    untouched = shop.changed_at(*main_stacks)
    shop.write("./v1", BOB, CANARY.format(share=10))
    assert "The weights are those that are live" in shop.ship()
    assert shop.changed_at(*main_stacks) == untouched
    served = Counter()
    for user in range(USERS):
        body = {"model": "shop", "prompt": DOG_PROMPT, "max_tokens": DOG_TOKENS, "temperature": 0}
        reply = ask(route="v1/completions", body=body | {"user": f"user-{user}"})
        model = reply.headers["x-sagetext-model"]
        assert [reply.json()["choices"][0]["text"]] == {"main": first, "v2": second}[model]
        served[model] += 1
    assert 5 <= served["v2"] <= 15
    chat = {"model": "v2", "messages": [{"role": "user", "content": "a secret"}], "max_tokens": 3}
    chatted = ask(bob, route="v1/chat/completions", body=chat)
    assert (chatted.status_code, chatted.headers["x-sagetext-model"]) == (200, "v2")
    assert ask(bob, "v2", body={"length": -1}).status_code == 400
    assert ask(model="v3").status_code == 404
    assert shop.status()["models"]["v2"]["traffic"] == 10

    # Who used what.
    cloud.sagemaker.ship_logs()
    usage = shop.json("usage")
    rows = {(row["key"], row["model"]): row for row in usage["rows"]}
    assert rows["alice", "main"]["requests"] == served["main"] + 1
    assert rows["alice", "v2"]["requests"] == served["v2"]
    assert rows["alice", "v2"]["generated_tokens"] == served["v2"] * DOG_TOKENS
    assert (rows["bob", "v2"]["requests"], rows["bob", "v2"]["refused"]) == (2, 1)
    assert usage["quotas"] == [{"key": "alice", "daily_quota": 1000, "left": 1000 - USERS - 2}]
    traced = shop.sagetext("logs", "--json", "--request-id", chatted.headers["x-request-id"])
    assert sorted(json.loads(line)["source"] for line in traced.stdout.splitlines()) == [
        "proxy",
        "v2",
    ]
    everything = shop.sagetext("logs", "--since", "1h").stdout
    assert not [text for text in (alice, bob, "a secret", DOG_PROMPT) if text in everything]

    # Revoking a key reads no weights, so it works with both folders out of reach.
    untouched = shop.changed_at(*main_stacks, *canary_stacks)
    shop.write("./gone", CANARY.format(share=100).replace("./v2", "./gone"))
    shop.ship("--only", "api")
    assert shop.changed_at(*main_stacks, *canary_stacks) == untouched
    assert ask(bob).status_code == 403
    assert ask().json()["output"] == second

    # Promoting it builds nothing.
    builds = len(cloud.codebuild.logs)
    shop.write("./v2", CANARY.format(share=0))
    assert "This deploy ships new weights, from ./v2" in shop.ship()
    promoted = ask()
    assert (promoted.json()["output"], promoted.headers["x-sagetext-model"]) == (second, "main")

    # Going back needs neither a build nor the old weights, and later deploys keep to it.
    shutil.rmtree(tmp_path / "v1")
    versions = shop.json("history", "--model-name", "main")["versions"]
    assert [(one["source"], one["live"]) for one in versions] == [("./v2", True), ("./v1", False)]
    assert versions[0]["fingerprint"] == promoted.headers["x-sagetext-weights"]
    assert "is not kept" in shop.sagetext("rollback", "abcdef", "--yes", status=1).stderr
    shop.sagetext("rollback", "--yes")
    assert ask().json()["output"] == first

    # A dropped model stops billing.
    shop.write("./v2")
    said = shop.ship()
    assert "sagetext rollback --undo" in said and "Removing the model v2" in said
    assert not set(canary_stacks) & set(cloud.stacks())
    assert ask().json()["output"] == first
    assert len(cloud.codebuild.logs) == builds
    assert (shop.url, shop.key_of("alice")) == (url, alice)

    shop.sagetext("teardown", "--all", "--yes")
    assert cloud.inventory() == before


def test_the_teardown_function_removes_what_a_plain_cdk_deploy_dropped(cloud, tmp_path):
    before = cloud.inventory()
    shop = Shop(cloud, tmp_path)
    domain = 'domain = "api.example.com/text"\nhosted_zone = "{}"\n[keys.default]'
    zone = cloud.client("route53").create_hosted_zone(Name="example.com", CallerReference="shop")

    def deploy(*tables):
        shop.write("./v1", *tables)
        settings = tmp_path / "sagetext.toml"
        named = domain.format(zone["HostedZone"]["Id"])
        settings.write_text(settings.read_text().replace("[keys.default]", named))
        shop.deploy()

    deploy(CANARY.format(share=50))
    (mapping,) = cloud.client("apigateway").get_base_path_mappings(domainName="api.example.com")[
        "items"
    ]
    assert (mapping["basePath"], mapping["stage"]) == ("text", "stage")
    assert shop.status()["url"] == "https://api.example.com/text/gettext"

    deploy()
    image, endpoint = shop.names.of("v2").own_stacks
    for stack in (endpoint, image):
        cloud.pass_time(timedelta(hours=1))
        assert cloud.fire_schedules("shop", "shop/v2") == ["not_due", "deleting"]
        wait_for(lambda stack=stack: stack not in cloud.stacks(), f"{stack} to go")
    assert shop.caller()().status_code == 200

    shop.sagetext("teardown", "--all", "--yes")
    assert cloud.inventory() == before
