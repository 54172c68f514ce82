"""Transformers' Trainer, TRL and PEFT take the step that the model's own loss asks for, routing loss included."""

import pytest
import tiny
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

from hf_mod import MoDError

IDS = tiny.token_ids(4, 12)
DATA = Dataset.from_dict({"input_ids": IDS.tolist(), "labels": IDS.tolist()})
ONE_PLAIN_STEP = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "bf16": False}
ONE_PLAIN_STEP |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "use_cpu": True}
ONE_PLAIN_STEP |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}

each_model = pytest.mark.parametrize(("preset", "lora"), [("retrofit", False), ("paper", False), ("retrofit", True)])


def build(preset, lora):
    torch.manual_seed(0)
    model = tiny.routed(preset=preset)
    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", modules_to_save=["router", "bypass"])
    return get_peft_model(model, config) if lora else model


def step_by_hand(model, part):
    model.train()(input_ids=IDS, labels=IDS)[part].backward()
    return {name: p - 0.1 * p.grad for name, p in model.named_parameters() if p.grad is not None and "router" in name}


def check(model, preset, lora):
    expected, without = (step_by_hand(build(preset, lora), part) for part in ("loss", "lm_loss"))
    assert max((expected[name] - without[name]).abs().max() for name in expected) > 3e-4
    torch.testing.assert_close({name: model.get_parameter(name) for name in expected}, expected, atol=3e-5, rtol=0)


@each_model
def test_trainer(preset, lora, tmp_path):
    trainer = Trainer(build(preset, lora), TrainingArguments(tmp_path, **ONE_PLAIN_STEP), train_dataset=DATA)
    trainer.train()
    check(trainer.model, preset, lora)
    expected = trainer.model.eval()(input_ids=IDS, labels=IDS).loss
    assert trainer.evaluate(DATA)["eval_loss"] == pytest.approx(expected.item(), rel=1e-4)


class RoutedSFTTrainer(SFTTrainer):
    compute_loss = Trainer.compute_loss


def sft(kind, model, folder):
    return kind(model, SFTConfig(folder, **ONE_PLAIN_STEP), train_dataset=DATA, processing_class=tiny.tokenizer())


@each_model
def test_trl_with_the_model_s_loss(preset, lora, tmp_path):
    trainer = sft(RoutedSFTTrainer, build(preset, lora), tmp_path)
    trainer.train()
    check(trainer.model, preset, lora)


@each_model
def test_trl_s_own_loss_fails_loudly(preset, lora, tmp_path):
    with pytest.raises(MoDError, match="subclass SFTTrainer"):
        sft(SFTTrainer, build(preset, lora), tmp_path).train()


def test_the_decoder_alone_trains_when_its_routing_loss_is_used_or_off():
    decoder = tiny.routed().train().model
    output = decoder(IDS)
    (output.last_hidden_state.square().mean() + output.routing_loss).backward()
    decoder.zero_grad()
    decoder.config.routing_loss_weight = 0
    decoder(IDS).last_hidden_state.square().mean().backward()
    assert decoder.routes["mlp_1"].router.weight.grad.any()
