"""`[models.NAME]` and `domain`."""

import pytest

from sagetext.contract.errors import SagetextError
from sagetext.settings.file import load_settings

V2 = '[models.v2]\nmodel = "acme/v2"\n'


@pytest.fixture
def load(tmp_path):
    def from_text(text, **context):
        (tmp_path / "sagetext.toml").write_text(f'name = "shop"\n{text}')
        return load_settings(tmp_path / "sagetext.toml", context)

    return from_text


def test_a_further_model_inherits_how_to_host_but_never_the_weights(load):
    main = 'model = "./lora"\nbase_model = "acme/base"\nprecision = "fast"\nthreads = 2\n'
    settings = load(f'{main}{V2}instance_type = "ml.m5.large"\nthreads = ""\ntraffic = 10')
    v2 = settings.for_model("V2")
    assert (v2.model, v2.base_model, v2.precision, v2.threads) == ("acme/v2", None, "fast", None)
    assert (v2.instance_type, settings.instance_type) == ("ml.m5.large", "ml.t2.medium")
    assert v2.names.own_stacks == ("shop-Image-v2", "shop-Endpoint-v2")
    assert v2.folder == settings.folder
    assert settings.traffic == {"main": 90, "v2": 10}


def test_a_dotted_key_changes_one_share(load):
    settings = load(V2, **{"models.v2.traffic": "25"})
    assert (settings.traffic["v2"], settings.for_model("v2").model) == (25, "acme/v2")


def test_an_environment_names_its_own_stacks(load):
    settings = load(f'{V2}[env.dev]\nexpires_after = "1h"', env="dev")
    assert settings.for_model("v2").names.endpoint_stack == "shop-dev-Endpoint-v2"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f'{V2}traffic = 60\n[models.v3]\nmodel = "a/b"\ntraffic = 50', "adds up to 110"),
        (f"{V2}traffic = -1", "traffic"),
        (f"{V2}traffic = 0.1", "traffic"),
        (f"{V2}trafic = 10", "traffic"),
        (f'{V2}auth = "none"', "auth"),
        (f'{V2}[models.V2]\nmodel = "a/b"', "(?i)v2"),
        ('[models.main]\nmodel = "a/b"', "main"),
        ('[models.shop]\nmodel = "a/b"', "the deployment's"),
        ('[models."a b"]\nmodel = "a/b"', "a b"),
        ("[models.v2]\ntraffic = 10", "names no weights"),
        (f'{V2}task = "text-classification"\ntraffic = 10', "another task"),
        (f'{V2}triton_model = "x"', "models.v2: triton_model is only for"),
        ('domain = "api.example.com"', "needs a certificate"),
        ('hosted_zone = "Z0123456789ABCDEFGHIJ"', "only for a domain"),
        ('domain = "*.example.com"\nhosted_zone = "Z0123456789ABCDEFGHIJ"', "domain"),
    ],
)
def test_a_mistake_is_refused_by_name(load, text, words):
    with pytest.raises(SagetextError, match=words):
        load(text)


def test_an_unknown_model_is_told_the_known_ones(load):
    with pytest.raises(SagetextError, match=r"no model 'v22'.*v2"):
        load(V2).for_model("v22")


def test_a_domain_and_a_zone_as_they_are_pasted(load):
    zone = "/hostedzone/Z0123456789ABCDEFGHIJ"
    settings = load(f'domain = "https://API.example.com/text/"\nhosted_zone = "{zone}"')
    assert (settings.domain, settings.hosted_zone) == (
        "api.example.com/text",
        "Z0123456789ABCDEFGHIJ",
    )
