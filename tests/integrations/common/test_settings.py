"""A setting counts unless it is at its default, or is known not to matter."""

import dataclasses

from shmcache.integrations._common.settings import changed_settings, set_variables, short


@dataclasses.dataclass
class Settings:
    port: int = 8000
    log_level: str = "info"
    added_later: bool = False
    layers: set = dataclasses.field(default_factory=set)


def test_only_unlisted_settings_that_left_their_defaults_count():
    ignored = ("port", "log_*")
    assert changed_settings(Settings(port=1, log_level="debug"), ignored) == {}
    changed = changed_settings(Settings(added_later=True, layers={"b", "a"}), ignored)
    assert changed == {"added_later": True, "layers": ["a", "b"]}


def test_only_unlisted_variables_that_are_set_count(monkeypatch):
    monkeypatch.setenv("ENGINE_PORT", "1")
    monkeypatch.setenv("ENGINE_FUSION", "0")
    names = ("ENGINE_PORT", "ENGINE_FUSION", "ENGINE_UNSET")
    assert set_variables(names, ["*_PORT"]) == {"ENGINE_FUSION": "0"}


def test_a_long_value_is_shown_as_a_digest_that_never_changes():
    assert short({"b": 1, "a": None}) == '{"a": null, "b": 1}'
    assert short("x" * 49) == "#5b12b0e7c1532db82f24a22e"
