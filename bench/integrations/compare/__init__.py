"""The share of prompt tokens that are reused in chat: shmcache, vLLM's offloading and LMCache.

    make bench-compare

Every system runs under the same real vLLM engines on the CPU, with a tiny random model, and gets
the same requests and the same total host memory. Requests are sent one at a time, and each one's
saves end before the next begins. So the figures are counts: they say nothing of speed, or of
behaviour under load. Every output must equal that of the first row, which by default has no
connector. A row takes one to five minutes for each seed; `--systems`, `--mib` and `--seeds` choose
fewer. With `--no-model`, shmcache's rows take seconds for each seed.

`chats` describes the traffic, and `systems` the settings of each cache.
"""
