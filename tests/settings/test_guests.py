"""Models that share an endpoint, as the settings have them."""

import tomllib

import pytest

from sagetext.contract.errors import SagetextError
from sagetext.settings.file import load_settings
from sagetext.settings.promotion import promoted_file

GUEST = '[models.extra]\nendpoint = "main"\nmodel = "acme/extra"\n'


@pytest.fixture
def load(tmp_path):
    def load(text, *subfolders):
        for name in subfolders:
            (tmp_path / "customers" / name).mkdir(parents=True)
        (tmp_path / "sagetext.toml").write_text(text, encoding="utf-8")
        return load_settings(tmp_path / "sagetext.toml")

    return load


def test_a_guest_has_its_hosts_machine_and_no_stacks(load):
    settings = load(
        'handler = "h.py:H"\nmax_new_tokens = 9\nprecision = "small"\n[generation]\ntop_p = 0.5\n'
        '[models.big]\nmodel = "acme/big"\ninstance_type = "ml.m5.xlarge"\nmin_instances = 0\n'
        '[models.twin]\nendpoint = "BIG"\nmodel = "acme/twin"\ntraffic = 5\n'
        f'{GUEST}task = "embedding"\n'
    )
    twin, extra = settings.for_model("twin"), settings.guests["extra"]
    assert [model.names.model for model in settings.each_model()] == ["main", "big"]
    assert not [name for name in settings.stack_names if "twin" in name or "extra" in name]
    assert (twin.host.names.model, twin.component) == ("big", "demo-gpt2-component-big")
    assert (twin.max_new_tokens, twin.generation.stated, twin.handler) == (9, {"top_p": 0.5}, None)
    assert (extra.max_new_tokens, extra.generation.stated, extra.precision) == (None, {}, "fast")
    assert settings.traffic == {"main": 95, "big": 0, "twin": 5, "extra": 0}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (f'{GUEST}instance_type = "ml.m5.large"', "instance_type belongs to an endpoint"),
        (f"{GUEST}threads = 2", "Set it at the top level"),
        (f'{GUEST}draft_model = "a/b"', "draft_model belongs to an endpoint"),
        (f'{GUEST}task = "rerank"\nmax_new_tokens = 3', 'means nothing to task = "rerank"'),
        (f'{GUEST}task = "rerank"\ntraffic = 3', "another task"),
        (GUEST.replace('"main"', '"extra"'), "Use one of: main"),
        (f'existing_endpoint = "theirs"\n{GUEST}', "can run no other model"),
        (f'backend = "triton"\n{GUEST}', "can run no other model"),
        ('adapters = "a"\nimage = "docker"', "adapters cannot go with"),
        ('adapters = "a"\ntask = "embedding"', "adapters cannot go with"),
        ('task = "embedding"\nbackend = "huggingface"', 'needs backend = "sagetext"'),
        (f'{GUEST}[keys.a]\nmodels = ["extar"]', "keys.a.models.*Did you mean 'extra'"),
    ],
)
def test_what_could_not_take_effect_is_refused(load, text, said):
    with pytest.raises(SagetextError, match=said):
        load(text)


def test_subfolders_are_named_as_people_type_them(load):
    typed = ("Acme Corp", "Café_2", "1042", "acme.v2", ".git", "__MACOSX")
    settings = load('adapters = "customers"\n[keys.a]\nmodels = ["ACME Corp", "demo-gpt2"]', *typed)
    assert list(settings.guests) == ["1042", "acme-corp", "acme.v2", "cafe_2"]
    assert settings.key_models == {"a": ("acme-corp", "main")}
    assert settings.for_model("Café_2").model == str(settings.folder / "customers" / "Café_2")


@pytest.mark.parametrize(
    ("subfolders", "said"),
    [
        (["a b", "A-B"], "would both be the model 'a-b'"),
        (["Main"], "that name is taken"),
        (["extra"], "that name is taken"),
        (["日本"], "Rename it"),
        ([], "cannot read"),
    ],
)
def test_a_folder_that_cannot_be_listed_still_lets_the_settings_load(load, subfolders, said):
    settings = load(f'adapters = "customers"\n{GUEST}', *subfolders)
    assert len(settings.stack_names) == 4
    with pytest.raises(SagetextError, match=said):
        _ = settings.guests


def test_a_table_gives_a_subfolder_a_share(load):
    table = '[models.acme]\nendpoint = "main"\nmodel = "./customers/Acme"\ntraffic = 5'
    settings = load(f'adapters = "customers"\n{table}', "Acme", "bolt")
    assert settings.traffic == {"main": 95, "acme": 5, "bolt": 0}


def test_a_promoted_hosts_guests_follow_it_and_a_promoted_adapter_is_merged(load):
    text = 'model = "acme/v1"\n[models.v2]\nmodel = "acme/v2"\n' + GUEST.replace("main", "v2")
    after = tomllib.loads(promoted_file(text.encode(), load(text), "v2").decode())
    assert after == {"model": "acme/v2", "models": tomllib.loads(GUEST)["models"]}
    text = f'model = "acme/v1"\n{GUEST}'
    after = tomllib.loads(promoted_file(text.encode(), load(text), "extra", "acme/v1").decode())
    assert after == {"model": "acme/extra", "base_model": "acme/v1"}


def test_guests_are_built_once_and_a_changed_copy_has_its_own(load):
    settings = load(f"max_new_tokens = 9\n{GUEST}")
    assert settings.guests is settings.guests
    changed = settings.model_copy(update={"max_new_tokens": 5})
    assert [each.guests["extra"].max_new_tokens for each in (settings, changed)] == [9, 5]
    assert settings == settings.model_copy()
