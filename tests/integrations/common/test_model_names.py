"""The name by which `stats` shows a model."""

import pytest

from shmcache.integrations._common.hub import display_name

COMMIT = "12fd" * 10


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("Qwen/Qwen3-8B", "Qwen/Qwen3-8B"),
        (f"/cache/hub/models--Qwen--Qwen3-8B/snapshots/{COMMIT}", "Qwen/Qwen3-8B"),
        (f"/cache/hub/models--gpt2/snapshots/{COMMIT}/", "gpt2"),
        (f"/backup/snapshots/{COMMIT}", f"/backup/snapshots/{COMMIT}"),
        ("/long" * 20 + "/tuned", ("/long" * 20 + "/tuned")[-80:]),
        ("", ""),
    ],
)
def test_a_snapshot_is_shown_as_its_repository_and_any_other_source_as_given(source, shown):
    assert display_name(source) == shown
