import huggingface_hub
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from node.corpus import subwords
from node.corpus.subwords import SubwordTokenizer
from node.corpus.tokenizer import load_tokenizer
from protocol.errors import SwarmError


def encode(definition: str, *documents: list[str]) -> list[int]:
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subwords, "CHUNK_CHARACTERS", 200)
        patch.setattr(subwords, "_BATCH_CHARACTERS", 2000)
        return np.concatenate(list(SubwordTokenizer("test", definition).encode(documents))).tolist()


@pytest.fixture(scope="module")
def definitions(prose, byte_level_json):
    """Llama 2's kind adds a space at the start of its input, and BERT's drops white space."""
    llama = Tokenizer(models.BPE())
    llama.pre_tokenizer = pre_tokenizers.Metaspace()
    llama.train_from_iterator([prose[:5000]], trainers.BpeTrainer(vocab_size=120, show_progress=False))
    llama.pre_tokenizer = None
    llama.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    bert = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    bert.normalizer, bert.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    trainer = trainers.WordPieceTrainer(vocab_size=80, special_tokens=["[UNK]"], show_progress=False)
    bert.train_from_iterator([prose[:5000]], trainer)
    return {"gpt2": byte_level_json, "llama": llama.to_str(), "bert": bert.to_str()}


@pytest.mark.parametrize("kind", ["gpt2", "llama", "bert"])
@settings(max_examples=15)
@given(start=st.integers(0, 50_000), size=st.integers(1, 900))
def test_chunks_give_the_ids_of_the_whole_document(definitions, prose, kind, start, size):
    text = prose[start : start + 4000]
    reference = Tokenizer.from_str(definitions[kind])
    whole = reference.encode(text + ("<|endoftext|>" if kind == "gpt2" else "")).ids
    assert encode(definitions[kind], [text[at : at + size] for at in range(0, len(text), size)]) == whole


@pytest.mark.parametrize("text", ["swarm" * 500, " " * 999, "🙂" * 700, "你好，世界。" * 200], ids=range(4))
def test_text_with_no_good_place_to_cut_loses_nothing(byte_level_json, text):
    assert Tokenizer.from_str(byte_level_json).decode(encode(byte_level_json, [text])) == text


def test_each_document_that_has_text_is_ended(byte_level_json):
    ids = encode(byte_level_json, ["the\n"], [], ["swarm\n"])
    text = Tokenizer.from_str(byte_level_json).decode(ids, skip_special_tokens=False)
    assert text == "the\n<|endoftext|>swarm\n<|endoftext|>"


def test_saved_truncation_padding_and_dropout_are_ignored(byte_level_json, prose):
    tokenizer = Tokenizer.from_str(byte_level_json)
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=500)
    tokenizer.model.dropout = 0.5
    assert encode(tokenizer.to_str(), [prose[:1000]]) == encode(byte_level_json, [prose[:1000]])


def test_text_that_the_tokenizer_cannot_encode():
    with pytest.raises(SwarmError, match="cannot encode"):
        encode(Tokenizer(models.WordLevel({"a": 0}, unk_token="?")).to_str(), ["b"])


def test_a_file_or_its_folder(tmp_path, byte_level_json):
    (tmp_path / "tokenizer.json").write_text(byte_level_json, encoding="utf-8-sig")
    by_file, by_folder = load_tokenizer(str(tmp_path / "tokenizer.json")), load_tokenizer(str(tmp_path))
    assert by_file.name == by_folder.name == "tokenizer.json"
    assert by_file.definition == by_folder.definition == byte_level_json.encode()


@pytest.mark.parametrize("name", ["gpt2", "openai-community/gpt2"])
def test_hub_names(tmp_path, monkeypatch, byte_level_json, name):
    path = tmp_path / "download"
    path.write_text(byte_level_json, encoding="utf-8")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repo, _: {"openai-community/gpt2": path}[repo])
    assert load_tokenizer(name).name == name


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("", "is empty"),
        ("absent.json", "does not exist"),
        (".", "tokenizer.json does not exist"),
        ("config.json", "not a usable tokenizer"),
        ("someone/model", "check the name and the connection"),
    ],
)
def test_bad_names(tmp_path, monkeypatch, name, message):
    def offline(*_):
        raise ConnectionError("no\nroute")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text('{"layers": 4}')
    with pytest.raises(SwarmError, match=rf'\A.*{message}.*use "bytes".*\Z'):
        load_tokenizer(name)
