"""Model cards, made from a checkpoint's config and recipe."""

from hf_mod.model_cards.card import write_card
from hf_mod.model_cards.recording import record_evaluation

__all__ = ["record_evaluation", "write_card"]
