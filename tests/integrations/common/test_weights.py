"""Weights are known by their whole content, and only if they are provably the ones loaded."""

import fcntl
import hashlib
import json
import os
import shutil
import sys
import threading
import time
from pathlib import Path

import pytest
from support import MIB

from shmcache.integrations._common import hashing
from shmcache.integrations._common.files import UnknownWeights
from shmcache.integrations._common.weights import identify_weights

SHARD = "model.safetensors"


@pytest.fixture(autouse=True)
def digests(tmp_path_factory, monkeypatch):
    """The folder that remembers digests, here for files of any size."""
    home = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    monkeypatch.setattr(hashing, "_LEAST_REMEMBERED_BYTES", 0)
    return home / "shmcache" / "digests"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Downloads a commit of someone/model into a cache that is laid out as the Hub's client's."""
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub" / "models--someone--model"

    def download(commit, weights):
        snapshot = repository / "snapshots" / (commit * 40)
        for folder in (snapshot, repository / "blobs", repository / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        for name, content in {"config.json": b"{}", SHARD: weights}.items():
            if content is not None:
                blob = repository / "blobs" / hashlib.sha256(content).hexdigest()
                if not blob.exists():
                    blob.write_bytes(content)
                (snapshot / name).symlink_to(os.path.relpath(blob, snapshot))
        (repository / "refs" / "main").write_text(commit * 40)
        return snapshot

    return download


def write(folder, weights=b"one"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text("{}")
    (folder / SHARD).write_bytes(weights)
    return folder


def engine_starts():
    """Return a time that is clearly after all earlier changes, and before all later ones."""
    time.sleep(0.015)
    now = time.time_ns()
    time.sleep(0.015)
    return now


def content(model, started=None, **options):
    started = started or engine_starts()
    return identify_weights(str(model), loaded_after=started, **options).content(60)


def test_copies_and_other_names_are_the_same_weights(tmp_path):
    model = write(tmp_path / "model")
    copy = Path(shutil.copytree(model, tmp_path / "copy", copy_function=shutil.copyfile))
    for name in ("README.md", "tokenizer.json", "training_args.bin", "original/consolidated.pth"):
        (copy / name).parent.mkdir(exist_ok=True)
        (copy / name).write_text("This does not decide KV.")
    (tmp_path / "link").symlink_to("copy/../model")
    assert content(model) == content(copy) == content(tmp_path / "link")


@pytest.mark.parametrize("name", [SHARD, "modeling.py", "vision/encoder.pt", "tokenizer.bin"])
def test_one_byte_of_any_file_that_may_matter_makes_other_weights(tmp_path, name):
    file = write(tmp_path) / name
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(bytes(3 * MIB))
    before, status = content(tmp_path), file.stat()
    with file.open("r+b") as stream:
        stream.seek(3 * MIB - 5)
        stream.write(b"x")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert content(tmp_path) != before


def move_the_link(root):
    (root / "next").symlink_to("releases/v2")
    (root / "next").rename(root / "live")


def swap(one, other):
    one.rename(one.with_name("old"))
    other.rename(one)


def swap_the_folder(root):
    swap(root / "releases/v1/model", root / "releases/v2/model")


def swap_the_parent(root):
    swap(root / "releases/v1", root / "releases/v2")


def swap_the_parent_and_write_to_it(root):
    swap_the_parent(root)
    (root / "releases/v1/ready").touch()


def move_a_file_in(root):
    (root / "releases/v2/model" / SHARD).rename(root / "releases/v1/model" / SHARD)


def write_in_place(root):
    (root / "releases/v1/model" / SHARD).write_bytes(b"two")


def remove_a_shard(root):
    (root / "releases/v1/model/second.safetensors").unlink()


@pytest.mark.parametrize(
    "change",
    [
        *(move_the_link, swap_the_folder, swap_the_parent, swap_the_parent_and_write_to_it),
        *(move_a_file_in, write_in_place, remove_a_shard),
    ],
)
def test_weights_that_may_not_be_the_ones_loaded_are_unknown(tmp_path, change):
    for version in ("v1", "v2"):
        model = write(tmp_path / "releases" / version / "model", version.encode())
        (model / "second.safetensors").touch()
        index = {"weight_map": {"a": SHARD, "b": "second.safetensors"}}
        (model / "model.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "live").symlink_to("releases/v1")
    started = engine_starts()
    change(tmp_path)
    with pytest.raises(UnknownWeights, match="after the engine started"):
        content(tmp_path / "live/model", started)


def test_writing_beside_the_weights_proves_nothing_against_them(tmp_path):
    shared = tmp_path / "shared"
    model = write(shared / "job" / "models" / "model")
    shared.chmod(0o1777)
    expected, started = content(model), engine_starts()
    for path in (shared / "socket", shared / "job" / "engine.log", model / "README.md"):
        path.touch()
    assert content(model, started) == expected


def test_the_caller_does_not_wait_for_the_hash_and_a_change_meanwhile_voids_it(
    tmp_path, monkeypatch
):
    go_on, hash_file = threading.Event(), hashing._hash_file
    monkeypatch.setattr(hashing, "_hash_file", lambda *given: go_on.wait() and hash_file(*given))
    weights = identify_weights(str(write(tmp_path)), loaded_after=engine_starts())
    assert weights.content() is None
    (tmp_path / SHARD).write_bytes(b"two")
    go_on.set()
    with pytest.raises(UnknownWeights, match="after it was loaded"):
        weights.content(60)


def test_a_digest_is_remembered_for_the_next_process(tmp_path, monkeypatch, digests):
    expected = content(write(tmp_path))
    copy = identify_weights(str(tmp_path), loaded_after=None).copy
    with monkeypatch.context() as patch:
        patch.setitem(hashing._ALGORITHMS, hashing.FAST, None)
        assert content(tmp_path) == expected
        shutil.rmtree(digests)  # Another container has only what the pool remembers.
        assert content(tmp_path, known={copy: expected}) == expected
    assert content(write(tmp_path, b"two"), known={copy: expected}) != expected


def test_a_damaged_locked_or_missing_record_only_costs_time(tmp_path, monkeypatch, digests):
    expected = content(write(tmp_path / "model"))
    for record in digests.iterdir():
        record.write_bytes(record.read_bytes()[:9])
    assert content(tmp_path / "model") == expected
    monkeypatch.setattr(hashing, "_LEAST_LOCK_SECONDS", 0.05)
    with next(digests.glob(f"{hashing.FAST}-*")).open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert content(tmp_path / "model") == expected
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "model" / SHARD))
    assert content(tmp_path / "model") == expected


@pytest.mark.parametrize("index", [b"not JSON", b"[]", b'{"weight_map": {"a": 1}}'])
def test_a_folder_that_cannot_be_read_is_unknown(tmp_path, index):
    (write(tmp_path) / "model.safetensors.index.json").write_bytes(index)
    with pytest.raises(UnknownWeights, match="cannot be read"):
        content(tmp_path)


def test_a_config_alone_does_not_identify_weights(tmp_path):
    (write(tmp_path) / SHARD).unlink()
    with pytest.raises(UnknownWeights, match="holds no weights"):
        content(tmp_path)


def test_a_hub_name_its_snapshot_and_a_copy_are_the_same_weights(tmp_path, hub):
    started = engine_starts()
    snapshot = hub("a", b"one")  # The engine downloads it itself.
    names = {content("someone/model", started), content(snapshot, started)}
    assert names == {content(write(tmp_path / "copy"))}


def test_a_branch_that_moved_is_unknown_but_a_commit_is_not(hub):
    hub("a", b"one")
    expected, started = content("someone/model"), engine_starts()
    hub("b", b"two")
    with pytest.raises(UnknownWeights, match="branch main of someone/model moved"):
        content("someone/model", started)
    assert content("someone/model", started, revision="a" * 40) == expected
    assert content("someone/model") != expected


def test_a_blob_that_was_written_over_is_unknown(hub):
    snapshot, started = hub("a", b"one"), engine_starts()
    (snapshot / SHARD).write_bytes(b"two")
    with pytest.raises(UnknownWeights, match="changed after"):
        content("someone/model", started)


def test_a_snapshot_without_its_weights_is_known_by_its_commit(hub):
    hub("a", None)
    assert content("someone/model") == "commit:" + "a" * 40
    assert identify_weights("s3://bucket/model", loaded_after=0).out_of_reach


def test_the_digest_is_the_one_under_which_kv_is_stored(tmp_path):
    model = write(tmp_path / "model", b"weights")
    assert content(model) == "3f8a3988a8010ac4a8e054a52af3b0a7"


def test_an_unreadable_file_that_holds_no_weights_does_not_end_sharing(tmp_path, monkeypatch):
    model = write(tmp_path / "model")
    expected, opened = content(model), Path.open
    (model / "optimizer.pt").write_bytes(b"only the trainer may read this")

    def refuse(path, *arguments, **options):  # Root could read it whatever its mode.
        if path.name == "optimizer.pt":
            raise PermissionError(path)
        return opened(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", refuse)
    assert content(model) == expected


def test_the_callers_thread_reads_no_more_than_a_sample_of_the_weights(tmp_path):
    def bytes_read():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    model = write(tmp_path / "model", os.urandom(8 * MIB))
    before = bytes_read()
    assert identify_weights(str(model), loaded_after=None).content(60)
    assert bytes_read() - before < MIB


@pytest.mark.parametrize("revision", [None, "a" * 40], ids=["branch", "commit"])
def test_a_hub_name_is_unknown_where_the_hubs_package_is_missing(monkeypatch, revision):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    weights = identify_weights("someone/model", revision=revision, loaded_after=None)
    with pytest.raises(UnknownWeights, match=r"needs huggingface_hub; name them .* weights_id"):
        weights.content()


def test_weights_are_unknown_if_no_thread_can_hash_them(tmp_path, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    (tmp_path / SHARD).write_bytes(b"weights")
    monkeypatch.setattr(threading.Thread, "start", refuse)
    weights = identify_weights(str(tmp_path), loaded_after=None)
    with pytest.raises(UnknownWeights, match="can't start new thread"):
        weights.content()
