"""`shmcache size`."""

from __future__ import annotations

import contextlib
from dataclasses import asdict

import click
from rich.console import Group, RenderableType
from rich.text import Text

from shmcache._pool.location import Location
from shmcache._pool.mapping import Pool
from shmcache._sizing.model_config import ModelSize, load_config, model_size, tokens_in_pool
from shmcache._util.sizes import GIB, KIB, format_size, parse_pool_size
from shmcache.cli.options import Parsed, json_option, kv_dtype_option, pool_option, print_json
from shmcache.cli.screen import paragraph, show, table
from shmcache.errors import ShmCacheError

_USUAL_SIZES = (16 * GIB, 64 * GIB, 256 * GIB, 1024 * GIB)


@click.command()
@click.argument("model")
@pool_option
@json_option
@click.option(
    "--size",
    "sizes",
    type=Parsed("size", parse_pool_size),
    multiple=True,
    help="A pool's size; may be repeated.  [default: the running pool's, and some usual ones]",
)
@kv_dtype_option
@click.option(
    "--tensor-parallel-size",
    "--tp",
    "ranks",
    type=click.IntRange(min=1, max=1024),
    default=1,
    show_default=True,
    metavar="N",
    help="The engine's tensor-parallel size.",
)
@click.option(
    "--chunk-tokens",
    type=click.IntRange(min=1, max=1 << 30),
    default=256,
    show_default=True,
    metavar="N",
    help="Tokens in a chunk.",
)
@click.option(
    "--checkpoint-tokens",
    type=click.IntRange(min=1, max=1 << 30),
    default=8192,
    show_default=True,
    metavar="N",
    help="For a model with recurrent state, the tokens for which one checkpoint is kept.",
)
@click.option(
    "--conversation-tokens",
    type=click.IntRange(min=1, max=1 << 30),
    default=8192,
    show_default=True,
    metavar="N",
    help="The length of a typical conversation, each of which leaves a tail.",
)
@click.option(
    "--ignore-field",
    "ignored",
    multiple=True,
    metavar="NAME",
    help="A field of the config that you know not to change the KV; may be repeated.",
)
def size(
    model: str,
    location: Location,
    as_json: bool,
    sizes: tuple[int, ...],
    kv_dtype: str | None,
    ranks: int,
    chunk_tokens: int,
    checkpoint_tokens: int,
    conversation_tokens: int,
    ignored: tuple[str, ...],
) -> None:
    """Show a model's bytes per token, and tokens per pool.

    MODEL is a Hugging Face config.json, its folder, or a name such as Qwen/Qwen3-8B.
    """
    kv = model_size(load_config(model), kv_dtype, ranks, ignored, chunk_tokens)
    chunk = kv.bytes_per_token * chunk_tokens
    other = (kv.checkpoint_bytes or 0) / checkpoint_tokens + kv.tail_bytes / conversation_tokens
    tokens = {
        pool: tokens_in_pool(pool, kv.bytes_per_token, chunk_tokens, ranks, other)
        for pool in sizes or sorted({*_running_size(location), *_USUAL_SIZES})
    }
    if as_json:
        pools = [{"size_bytes": pool, "tokens": count} for pool, count in tokens.items()]
        chunks = {"chunk_tokens": chunk_tokens, "chunk_bytes": chunk}
        chunks |= {
            "checkpoint_tokens": checkpoint_tokens,
            "conversation_tokens": conversation_tokens,
        }
        print_json({"model": model, **asdict(kv), **chunks, "pools": pools})
    else:
        show(_report(model, kv, chunk_tokens, checkpoint_tokens, conversation_tokens, tokens))


def _running_size(location: Location) -> list[int]:
    with contextlib.suppress(ShmCacheError):
        return [Pool.open(location.for_administration()).size]
    return []


def _report(
    model: str,
    kv: ModelSize,
    chunk_tokens: int,
    checkpoint_tokens: int,
    conversation_tokens: int,
    tokens: dict[int, int],
) -> RenderableType:
    chunk, notes = kv.bytes_per_token * chunk_tokens, list(kv.notes)
    rank_chunk = kv.rank_bytes_per_token * chunk_tokens
    sizes = [f"{format_size(chunk)} per chunk of {chunk_tokens:,} tokens, over all ranks"]
    if kv.tensor_parallel_size > 1:
        sizes[0] += f"; {format_size(rank_chunk)} on each of {kv.tensor_parallel_size}"
    if kv.checkpoint_bytes:
        sizes.append(
            f"{format_size(kv.checkpoint_bytes)} per checkpoint of {kv.state_layers} recurrent "
            f"layers, counted once for every {checkpoint_tokens:,} tokens"
        )
    if kv.tail_bytes:
        sizes.append(
            f"{format_size(kv.tail_bytes)} for the tail of each conversation of "
            f"{conversation_tokens:,} tokens"
        )
    if rank_chunk > GIB:
        notes.append("A chunk is at most 1 GiB on each rank. Lower chunk_tokens if need be.")
    elif rank_chunk < 64 * KIB:
        notes.append(
            "Chunks are under 64 KiB, so lower the daemon's --min-chunk to hold this many."
        )
    if 0 in tokens.values():
        notes.append("A pool with 0 tokens is smaller than one chunk. Raise --size.")
    rows = [[format_size(pool), f"{count:,}"] for pool, count in tokens.items()]
    return Group(
        paragraph(f"{model}: {kv.attention} attention, {kv.kv_dtype}", "bold"),
        paragraph(f"{kv.bytes_per_token:,} bytes per token = {kv.formula}", hang=2),
        *(paragraph(line, hang=2) for line in sizes),
        Text(),
        table(["pool", "tokens"], rows, text=()),
        *(part for note in notes for part in (Text(), paragraph(note))),
    )
