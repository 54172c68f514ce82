"""Opening the models that commands are given, with errors that say what is wrong."""

import copy
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig, PreTrainedModel

from hf_mod.data import TOKEN_LIMIT, Data, Packed, Tokens, Windows, load_tokens
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.errors import MoDError, check_choice
from hf_mod.model.flops import CONTEXT
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.progress import note

Name = str | os.PathLike[str]  # a folder or a Hub id
Capacity = float | Sequence[float]  # for all routed layers, or for each

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
PACKINGS, LOSS_ON = ("apart", "joined"), ("answers", "all")
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def pick_device(device: str | torch.device | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        chosen = torch.device(device or accelerator or "cpu")
    except RuntimeError:
        raise MoDError(f'"{device}" is not a device. Try cpu, cuda, cuda:1 or mps.') from None
    if chosen.type != "cpu" and (
        accelerator is None
        or chosen.type != accelerator.type
        or (chosen.index or 0) >= torch.accelerator.device_count()
    ):
        raise MoDError(f"This PyTorch sees no {chosen} device. Leave --device out to use what there is.")
    return chosen


def pick_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype | str:
    """By default float32 on a CPU, and the checkpoint's own ("auto") on an accelerator."""
    if dtype is None:
        return torch.float32 if device.type == "cpu" else "auto"
    if isinstance(dtype, torch.dtype) or dtype == "auto":
        return dtype
    if dtype not in DTYPES:
        raise MoDError(f'The dtype must be one of {", ".join(DTYPES)} or auto, not "{dtype}".')
    return DTYPES[dtype]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_count(name: str, value: int, least: int = 1) -> None:
    if value < least:
        raise MoDError(f"{name} must be at least {least}, not {value}.")


def public_name(name: Name) -> str:
    """A Hub id as it is, and a folder without its path."""
    return Path(name).resolve().name if os.path.exists(name) or os.path.isabs(name) else str(name)


@contextmanager
def explained(name: Name) -> Iterator[None]:
    """Turn the libraries' errors about a damaged or unreachable checkpoint into one line."""
    try:
        yield
    except MoDError:
        raise
    except UnpicklingError:
        raise MoDError(f"The weights of {name} are damaged, or hold code that is not safe to unpickle.") from None
    except (OSError, ValueError, SafetensorError) as error:
        raise MoDError(f"Cannot load {name}: {str(error).strip().partition(chr(10))[0]}") from error


def adapter_base(name: Name) -> str | None:
    """If `name` is the folder of a PEFT adapter, the model that it goes over."""
    file = Path(name, "adapter_config.json")
    if not file.is_file() or Path(name, "config.json").is_file():
        return None
    with explained(name):
        base = json.loads(file.read_bytes()).get("base_model_name_or_path")
    if not base or not (Path(base, "config.json").is_file() or HUB_ID.fullmatch(base)):
        raise MoDError(
            f"{name} is an adapter for {base}, which is not there. Correct base_model_name_or_path in {file}."
        )
    return base


def read_config(name: Name) -> dict[str, Any]:
    """The model's config.json. None of its code is run."""
    path = Path(name)
    if path.is_file():
        raise MoDError(f"{name} is a file. Give the model's folder, or its Hub id.")
    if path.is_dir() and not (path / "config.json").is_file():
        raise MoDError(f"{name} has no config.json, so it is not a Transformers model folder.")
    if not path.is_dir() and not HUB_ID.fullmatch(str(name)):
        raise MoDError(f"There is no folder {name}. Give a model's folder, or its Hub id.")
    with explained(name):
        try:
            config = PreTrainedConfig.get_config_dict(str(name))[0]
        except OSError:
            if path.is_dir():
                raise
            raise MoDError(
                f"{name} is neither a folder nor a model that could be fetched from the Hub. "
                "Check the name and the connection; a private or gated model needs `hf auth login`."
            ) from None
    if "model_type" not in config:
        raise MoDError(f"{name} has no config.json that names a model_type, so it is not a Transformers model.")
    return config


def routed_config(model: Name | MoDForCausalLM, budget: float | None, capacity: Capacity | None = None) -> MoDConfig:
    """The config of a converted model, once it is clear that the model can run at `budget` or `capacity`."""
    check_amount(budget, capacity)
    if isinstance(model, MoDForCausalLM):
        config = model.config
    elif isinstance(model, torch.nn.Module):
        raise MoDError(f"A {type(model).__name__} is not a routed model. Convert it first, with hf_mod.convert.")
    elif (base := adapter_base(model)) is not None:
        config = routed_config(base, None)
        config.backbone_trained = True
    elif read_config(model)["model_type"] != MoDConfig.model_type:
        raise MoDError(f"{model} is not a routed model. Convert it first: hf-mod convert {model} OUT")
    else:
        with explained(model):
            config = AutoConfig.from_pretrained(str(model), trust_remote_code=False)
    if budget is not None:
        config.check_budget(budget)
    if capacity is not None:
        copy.deepcopy(config).set_capacity(capacity)
    return config


def check_amount(budget: float | None, capacity: Capacity | None) -> None:
    if budget is not None and capacity is not None:
        raise MoDError("Give a budget or a capacity, not both: each decides the other.")


def load_model(name: Name, device: Any, dtype: Any, **options: Any) -> PreTrainedModel:
    """A routed or dense model, in `eval()`. A checkpoint that lacks a tensor is refused, not filled in at random."""
    if (base := adapter_base(name)) is not None:
        from peft import PeftModel  # it takes seconds to import

        model = load_model(base, device, dtype, **options)
        with explained(name):
            return PeftModel.from_pretrained(model, str(name)).merge_and_unload()
    device = pick_device(device)
    options = {"dtype": pick_dtype(dtype, device), "device_map": device, "trust_remote_code": False, **options}
    options["use_kernels"] = False  # on a GPU it would fetch code from the Hub, some of it without a backward pass
    with explained(name):
        model, info = AutoModelForCausalLM.from_pretrained(
            str(name), output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    if broken := sorted(info["missing_keys"]) or sorted(key for key, *_ in info["mismatched_keys"]):
        raise MoDError(f"The weights of {name} do not fit its config: {broken[0]} is missing or has another shape.")
    return model


@contextmanager
def routed_model(
    model: Name | MoDForCausalLM,
    budget: float | None,
    device: Any,
    dtype: Any,
    hold_budget: bool | None = None,
    capacity: Capacity | None = None,
) -> Iterator[Any]:
    """The model in `eval()` at this budget. One that is in memory already is left as it was found."""
    if isinstance(model, MoDForCausalLM) and (device is not None or dtype is not None):
        raise MoDError("device and dtype apply when a model is loaded. Move one that is in memory with .to().")
    routed = model if isinstance(model, MoDForCausalLM) else load_model(model, device, dtype)
    was_training, own = routed.training, (routed.config.budget, routed.config.hold_budget, routed.config.capacity)
    try:
        if budget is not None:
            routed.set_budget(budget)
        if capacity is not None:
            routed.set_capacity(capacity)
        if hold_budget is not None:
            routed.config.hold_budget = hold_budget
        yield routed.eval()
    finally:
        routed.train(was_training)
        routed.config.budget, routed.config.hold_budget, routed.config.capacity = own


def find_tokenizer(model: Name | PreTrainedModel, trust_remote_code: bool = False, **access: Any) -> Any:
    """The tokenizer that is saved with a model, or None."""
    name = model.name_or_path if isinstance(model, PreTrainedModel) else str(model)
    files = "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json"
    if not name or (Path(name).is_dir() and not any((Path(name) / file).exists() for file in files)):
        return None
    with explained(f"the tokenizer of {name}"):
        return AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, **access)


def load_tokenizer(model: Name | PreTrainedModel, tokenizer: Any = None) -> Any:
    tokenizer = find_tokenizer(model) if tokenizer is None else tokenizer
    if tokenizer is None and isinstance(model, PreTrainedModel):
        raise MoDError("This model did not come with a tokenizer. Pass one as tokenizer=.")
    if tokenizer is None:
        raise MoDError(f"{model} has no tokenizer. Save one into that folder with tokenizer.save_pretrained().")
    return tokenizer


def window_length(config: PreTrainedConfig, length: int | None = None) -> int:
    limit = config.max_position_embeddings
    if length is not None and not 2 <= length <= limit:
        raise MoDError(f"This model reads from 2 to {limit} tokens at a time, not {length}.")
    return length or min(CONTEXT, limit)


def check_vocabulary(highest_id: int, config: PreTrainedConfig) -> None:
    if highest_id >= config.vocab_size:
        raise MoDError(f"The tokenizer gives ids past the model's {config.vocab_size}. Is it this model's tokenizer?")


def _load_text(
    data: Data, column: str | None, tokenizer: Any, config: PreTrainedConfig, limit: int = TOKEN_LIMIT
) -> Tokens:
    tokens = load_tokens(data, tokenizer, column=column, limit=limit)
    if tokens.truncated:
        note(f"Using the first {len(tokens):,} tokens of the data.")
    check_vocabulary(int(tokens.ids.max(initial=0)), config)
    return tokens


def load_windows(
    data: Data, column: str | None, tokenizer: Any, config: PreTrainedConfig, length: int, fewest: int = 0
) -> Windows:
    tokens = _load_text(data, column, tokenizer, config)
    if len(tokens) < fewest:
        raise MoDError(f"There is too little text to learn from: {len(tokens)} tokens. Give a few thousand or more.")
    return tokens.windows(length)


def load_examples(
    data: Data,
    column: str | None,
    tokenizer: Any,
    config: PreTrainedConfig,
    length: int,
    packing: str,
    loss_on: str,
    limit: int = TOKEN_LIMIT,
) -> Packed:
    check_choice("--packing", packing, PACKINGS)
    check_choice("--loss-on", loss_on, LOSS_ON)
    tokens = _load_text(data, column, tokenizer, config, limit)
    return tokens.packed(length, apart=packing == "apart", answers_only=loss_on == "answers")
