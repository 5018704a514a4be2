"""How much KV a model makes for each token, worked out from its Hugging Face config."""

from shmcache._sizing.model_config.dtypes import parse_dtype
from shmcache._sizing.model_config.fields import ModelError
from shmcache._sizing.model_config.files import load_config
from shmcache._sizing.model_config.size import ModelSize, model_size, tokens_in_pool

__all__ = ["ModelError", "ModelSize", "load_config", "model_size", "parse_dtype", "tokens_in_pool"]
