"""Prompt tokens reused and computed on a whole host: shmcache, and vLLM's two CPU offloaders.

    make bench-scale ARGS="--chat conversation.jsonl"

Several of vLLM's real schedulers serve the same traffic with no model, so the figures are counts.
`--chat` is a trace in Mooncake's format, and without it only the generated agents run. Each cache
gets 1, 2 and 4 times the engines' own KV. The engines share shmcache's pool, and divide the memory
of the others. A cell takes 10 to 20 seconds; `--systems`, `--sizes` and `--routings` choose fewer.

`traffic` describes the requests and how they are scaled down, and `systems` the engines and caches.
"""
