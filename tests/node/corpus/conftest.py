import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

WORDS = ["the", "swarm", "trains", "naïve", "café", "it's", "12345", "x_y", "(model)", "“quoted”", "end.", "€5"]


@pytest.fixture(scope="session")
def prose() -> str:
    """About 60,000 characters, all of which Windows-1252 has."""
    rng = random.Random(0)
    gaps = [" "] * 12 + ["\n", "\n\n", "  ", "\n    ", "\t", " \n"]
    return "".join(rng.choice(WORDS) + rng.choice(gaps) for _ in range(9000)) + "end\n"


@pytest.fixture(scope="session")
def byte_level_json(prose) -> str:
    """A tiny tokenizer of GPT-2's kind."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=["<|endoftext|>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([prose[:5000]], trainer)
    return tokenizer.to_str()
