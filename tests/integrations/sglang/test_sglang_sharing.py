"""Which SGLang servers share KV: those with the same weights and settings, and no others."""

import os
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from compatibility import released
from sglang_server import PAGE, prompt, same, save

# isort: split
from sglang.srt.lora.lora_registry import LoRARef

from shmcache.integrations.sglang import _namespace, _settings


@pytest.fixture
def restart(start, pool, monkeypatch):
    """Start a server that finds its weights by itself, as if its process began just now."""
    monkeypatch.setattr(_namespace, "process_start", lambda: time.time_ns() + 10**8)
    return partial(start, version=None)


def folder(path, content=b"weights", name="model.safetensors"):
    path.mkdir(exist_ok=True)
    (path / name).write_bytes(content)
    return str(path)


def shares(first, second, between=lambda: None):
    with first() as server:
        sent = save(server, 2)
    between()
    with second() as server:
        got = server.prefetch(prompt(2))
    assert not got or same(got, sent)
    return bool(got)


def test_copies_of_one_model_share_whatever_their_paths(restart, tmp_path):
    first, copy = (
        partial(restart, model_path=folder(tmp_path / name), served_model_name=name)
        for name in "ab"
    )
    assert shares(first, copy)
    assert not shares(first, partial(restart, model_path=folder(tmp_path / "c", b"Weights")))


def test_unknown_weights_share_only_under_an_id(restart):
    def server(path, **extra):
        return partial(restart, model_path=path, extra={f"shmcache.{k}": extra[k] for k in extra})

    assert not shares(server("s3://bucket/a"), server("s3://bucket/a"))
    assert shares(server("s3://bucket/a", weights_id="x"), server("s3://bucket/b", weights_id="x"))
    with pytest.raises(ValueError, match="text in quotes"), server("a", weights_version=1.10)():
        pass


def test_a_backend_attached_after_the_files_changed_shares_with_nobody(start, pool, tmp_path):
    server = partial(start, version=None, model_path=folder(tmp_path))
    assert not shares(server, server)


@pytest.mark.parametrize(
    "setting",
    [
        {"model_loader_extra_config": '{"pattern": "other"}'},
        {"inkling2_loop_num_passes": 2},
        {"mamba_ssm_dtype": "bfloat16"},
        {"enable_quant_communications": True},
        {"mm_process_config": {"image": {"max_pixels": 9}}},
    ],
    ids=str,
)
def test_a_setting_that_may_change_kv_is_a_miss(start, pool, setting):
    assert not shares(start, partial(start, **setting))
    assert shares(partial(start, **setting), partial(start, **setting))


def test_a_setting_that_nobody_has_listed_is_a_miss(start, pool, monkeypatch):
    other = partial(start, enable_fp32_lm_head=True)
    monkeypatch.setitem(_settings._IGNORED, "exec.features", "")
    assert not shares(start, other)


@pytest.mark.parametrize(
    ("name", "value", "shared"),
    [
        ("SGLANG_DISABLE_DSA_INDEXER_FUSION", "1", False),
        ("SGLANG_DISABLE_DSA_INDEXER_FUSION", "0", True),
        ("SGLANG_LOG_GC", "1", True),
    ],
)
def test_a_variable_counts_unless_it_is_listed(start, pool, monkeypatch, name, value, shared):
    assert shares(start, start, partial(monkeypatch.setenv, name, value)) == shared


def test_settings_of_the_server_and_its_scheduler_do_not_count(start, pool):
    other = {"port": 1, "api_key": "secret", "mem_fraction_static": 0.5, "disable_cuda_graph": True}
    assert shares(start, partial(start, **other, download_dir="elsewhere", random_seed=7))


def test_a_setting_is_not_shown_in_the_pools_stats(start, pool):
    with start(model_loader_extra_config='{"password": "hunter2"}') as server:
        save(server, 1)
        fields = [namespace.fields for namespace in pool.stats().namespaces]
    assert "model_loader_extra_config" in str(fields)
    assert "hunter2" not in str(fields)


@pytest.mark.parametrize(
    "name",
    [
        *("lora_paths", "speculative_draft_model_path", "modelopt_checkpoint_restore_path"),
        *("decrypted_config_file", "quantization_param_path"),
    ],
)
def test_other_content_at_the_path_in_a_setting_is_a_miss(restart, tmp_path, name):
    write = partial(folder, tmp_path / "other", name="adapter_model.safetensors")
    value = write(b"old")
    if name == "lora_paths":
        value = [LoRARef(LoRARef.deterministic_id("a", value), "a", value)]
    elif name == "decrypted_config_file":
        value += "/adapter_model.safetensors"
    server = partial(restart, model_path=folder(tmp_path / "model"), **{name: value})
    assert shares(server, server)
    assert not shares(server, server, partial(write, b"new"))


def back_up_with_the_release(pool_name, here, servers):
    import sys

    sys.path.insert(0, here)
    from sglang_server import running_server, save

    for arguments in servers:
        with running_server(pool_name, **arguments) as server:
            pages = save(server, 2)
    return [page.numpy() for page in pages]


def test_what_the_release_stored_still_hits(restart, pool_name, tmp_path):
    path = folder(tmp_path)
    time.sleep(0.05)  # A process's start is known only to a hundredth of a second.
    servers = [{"model_path": path, "version": None}, {"model_path": "example/model", "version": 3}]
    here = os.fspath(Path(__file__).parent)
    sent = released.call(back_up_with_the_release, pool_name, here, servers)
    for arguments in servers:
        with restart(**arguments, inkling2_loop_num_passes=2) as server:
            assert server.prefetch(prompt(2)) == []
        with restart(**arguments, port=1) as server:
            tail = server.write(1, seed=5)
            assert server.back_up(prompt(3), tail, first_page=2) == PAGE
            expected = [*map(torch.from_numpy, sent), *server.read(tail)]
            assert same(server.prefetch(prompt(4)), expected)
            server.controller.clear_storage_backend()
            assert server.prefetch(prompt(2)) == []


def test_the_namespace_is_the_one_under_which_kv_is_stored(restart, pool, tmp_path):
    with restart(model_path=folder(tmp_path)) as server:
        save(server, 2)
    assert [space.name for space in pool.stats().namespaces if space.chunks] == [
        "sglang/weights/5cd02598285caa399d0ea0b5"
    ]
