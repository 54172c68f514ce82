"""Transformers' Trainer, TRL and PEFT take the step that the model's own loss asks for, routing loss included."""

from itertools import product

import pytest
import tiny
import torch
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from runs import in_two_processes
from torch.distributed.fsdp import FSDPModule
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from hf_mod import MoDError
from hf_mod.finetune.processes import whole

IDS = tiny.token_ids(4, 12)
DATA = Dataset.from_dict({"input_ids": IDS.tolist(), "labels": IDS.tolist()})
ONE_PLAIN_STEP = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "bf16": False}
ONE_PLAIN_STEP |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "use_cpu": True}
ONE_PLAIN_STEP |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}

MODELS = ("retrofit", False), ("paper", False), ("retrofit", True)


def lora_config():
    return LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", modules_to_save=["router", "bypass"])


def build(preset, lora):
    torch.manual_seed(0)
    model = tiny.routed(preset=preset)
    return get_peft_model(model, lora_config()) if lora else model


def stepped(model, loss):
    loss.backward()
    return {name: p - 0.1 * p.grad for name, p in model.named_parameters() if p.grad is not None and "router" in name}


def step_by_hand(model, part):
    return stepped(model, model.train()(input_ids=IDS, labels=IDS)[part])


def check(model, preset, lora):
    expected, without = (step_by_hand(build(preset, lora), part) for part in ("loss", "lm_loss"))
    assert max((expected[name] - without[name]).abs().max() for name in expected) > 3e-4
    torch.testing.assert_close({name: model.get_parameter(name) for name in expected}, expected, atol=3e-5, rtol=0)


@pytest.mark.parametrize(("preset", "lora"), MODELS)
def test_trainer(preset, lora, tmp_path):
    trainer = Trainer(build(preset, lora), TrainingArguments(tmp_path, **ONE_PLAIN_STEP), train_dataset=DATA)
    trainer.train()
    check(trainer.model, preset, lora)
    expected = trainer.model.eval()(input_ids=IDS, labels=IDS).loss
    assert trainer.evaluate(DATA)["eval_loss"] == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("trained", ["routes", "backbone"])
def test_a_saved_config_says_whether_the_backbone_has_been_trained(trained, converted, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(converted).requires_grad_(False)
    getattr(model.model, trained).requires_grad_(True)
    Trainer(model, TrainingArguments(tmp_path, **ONE_PLAIN_STEP), train_dataset=DATA).train()
    model.bfloat16().save_pretrained(tmp_path / "out")
    assert AutoConfig.from_pretrained(tmp_path / "out").backbone_trained == (trained == "backbone")


@pytest.mark.parametrize(("preset", "lora"), MODELS)
def test_sft_trainer(preset, lora, tmp_path):
    arguments = SFTConfig(tmp_path, **ONE_PLAIN_STEP)
    trainer = SFTTrainer(build(preset, lora), arguments, train_dataset=DATA, processing_class=tiny.tokenizer())
    trainer.train()
    check(trainer.model, preset, lora)


@pytest.mark.parametrize("lora", [False, True])
def test_dpo_trainer(lora, tmp_path):
    """At the first step, DPO gives each token of an answer a weight of beta / 2 over the number of pairs."""
    tokenizer, beta = tiny.tokenizer(), 0.1
    tiny.routed().save_pretrained(tmp_path / "model")
    pairs = [{"prompt": "Which one?", "chosen": " This one", "rejected": " That other"}]
    pairs += [{"prompt": "And here?", "chosen": " The first", "rejected": " None"}]
    options = ONE_PLAIN_STEP | {"per_device_train_batch_size": 1, "beta": beta}
    trainer = DPOTrainer(
        AutoModelForCausalLM.from_pretrained(tmp_path / "model"),
        args=DPOConfig(tmp_path / "run", **options),
        train_dataset=Dataset.from_list(pairs),
        processing_class=tokenizer,
        peft_config=lora_config() if lora else None,
    )
    trainer.train()

    def by_hand(share):
        model, loss = tiny.routed().train(), 0
        for pair, (side, sign) in product(pairs, {"chosen": 1, "rejected": -1}.items()):
            ids = tokenizer(pair["prompt"] + pair[side] + tokenizer.eos_token, return_tensors="pt").input_ids
            labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(tokenizer(pair["prompt"]).input_ids), -100)
            output = model(ids, labels=labels, num_items_in_batch=len(pairs))
            loss = loss + beta / 2 * (sign * output.lm_loss + share * output.routing_loss)
        return stepped(model, loss)

    expected, without = by_hand(1), by_hand(0)
    assert max((expected[name] - without[name]).abs().max() for name in expected) > 3e-4
    model = trainer.model.merge_and_unload() if lora else trainer.model
    torch.testing.assert_close({name: model.get_parameter(name) for name in expected}, expected, atol=3e-5, rtol=0)


def train_sharded(preset, checkpointing, folder):
    """Accelerate offers FSDP only to accelerators, so its state is set here as it would be for them."""
    options = {"gradient_accumulation_steps": 1, "gradient_checkpointing": checkpointing, "ddp_backend": "gloo"}
    arguments = TrainingArguments(folder, fsdp=True, **ONE_PLAIN_STEP | options)

    def sharded(self, *args, original=AcceleratorState.__init__, **kwargs):
        original(self, *args, **kwargs)
        if kwargs.get("fsdp_plugin"):
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, kwargs["fsdp_plugin"]

    AcceleratorState.__init__ = sharded
    trainer = Trainer(build(preset, False), arguments, train_dataset=DATA)
    trainer.train()
    assert all(isinstance(layer, FSDPModule) for layer in trainer.model.model.backbone.layers)
    loss = trainer.evaluate(DATA)["eval_loss"]
    weights = {name: whole(tensor) for name, tensor in trainer.model.state_dict().items()}
    if trainer.is_world_process_zero():
        torch.save((weights, loss), folder / "result.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize(("preset", "checkpointing"), [("retrofit", True), ("paper", False)])
def test_trainer_under_fsdp_s_default_wrapping(preset, checkpointing, tmp_path):
    in_two_processes(tmp_path, train_sharded, preset, checkpointing, tmp_path)
    (weights, loss), model = torch.load(tmp_path / "result.pt"), build(preset, False)
    model.train()(input_ids=IDS, labels=IDS).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    torch.testing.assert_close(weights, model.state_dict(), atol=3e-5, rtol=0)
    assert loss == pytest.approx(model.eval()(input_ids=IDS, labels=IDS).loss.item(), rel=1e-3)


def test_a_loss_on_the_decoder_alone_fails_loudly():
    with pytest.raises(MoDError, match=r"output\.routing_loss"):
        tiny.routed().train().model(IDS).last_hidden_state.square().mean().backward()


def test_the_decoder_alone_trains_when_its_routing_loss_is_used_or_off():
    decoder = tiny.routed().train().model
    output = decoder(IDS)
    (output.last_hidden_state.square().mean() + output.routing_loss).backward()
    decoder.zero_grad()
    decoder.config.routing_loss_weight = 0
    decoder(IDS).last_hidden_state.square().mean().backward()
    assert decoder.routes["mlp_1"].router.weight.grad.any()
