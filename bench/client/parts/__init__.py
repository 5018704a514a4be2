"""The experiments. Each has a `run` that yields figures, and a docstring that heads its table."""

from bench.client.parts import attach, compare, growth, paged, prompt, readers, writers

PARTS = {
    "compare": compare,
    "paged": paged,
    "readers": readers,
    "writers": writers,
    "prompt": prompt,
    "growth": growth,
    "attach": attach,
}
