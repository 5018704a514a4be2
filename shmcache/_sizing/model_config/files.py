"""Finds and reads a model's config."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path

from shmcache._sizing.model_config.fields import Config, ModelError

_CONFIG = "config.json"
# NVIDIA's checkpoints keep their quantisation, and with it the KV dtype, in a file of its own.
_QUANTIZATION = "hf_quant_config.json"
_LARGEST_CONFIG = 16 << 20  # This guards against being handed the weights.


def load_config(model: str) -> Config:
    """Return the config in a file, in a model's folder, or under a name on Hugging Face."""
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        path /= _CONFIG
    elif not os.path.exists(path):
        path = _download(model.strip())
    config = _read_object(path)
    if path.name == _CONFIG and os.path.exists(beside := path.with_name(_QUANTIZATION)):
        own, separate = config.get("quantization_config"), _read_object(beside)
        config["quantization_config"] = {**separate, **(own if isinstance(own, dict) else {})}
    return config


def _read_object(path: Path) -> Config:
    try:
        with path.open("rb") as file:
            config = json.loads(file.read(_LARGEST_CONFIG))
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not JSON: {error}. Give the model's config.json.") from error
    if not isinstance(config, dict):
        raise ModelError(f"{path} holds no JSON object. Give the model's config.json.")
    return config


def _download(model: str) -> Path:
    """Fetch the config, and the file on quantisation beside it if the model has one."""
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model) or model.endswith(".json"):
        raise ModelError(f"{model} does not exist. Give a config.json, its folder or a model name.")
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils import EntryNotFoundError
    except ImportError:
        raise ModelError(
            f"{model} is no file or folder here, and looking it up by name needs a package.\n"
            "  Run `pip install huggingface-hub`, or give the path of its config.json."
        ) from None
    path = None
    try:
        path = Path(hf_hub_download(model, _CONFIG))
        hf_hub_download(model, _QUANTIZATION)
    except Exception as error:  # The Hub's errors share no base class with its HTTP library's.
        if path is not None and isinstance(error, EntryNotFoundError):
            return path
        reason = str(error).strip().split("\n")[0]
        raise ModelError(
            f"{model} is no file or folder here, and Hugging Face gave no config for it: {reason}\n"
            "  Check the name, set HF_TOKEN for a gated model, or give the path of its config.json."
        ) from error
    return path
