"""Tokenizers, and the JSON strings that an encoder config stores them as."""

from collections.abc import Sequence

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from dci_lightning.utils.errors import require

SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]")


def load_tokenizer(name: str) -> PreTrainedTokenizerFast:
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    require(len(tokenizer) > len(tokenizer.all_special_tokens), f"{name} has no tokenizer vocabulary.")
    return tokenizer


def load_siglip_tokenizer(name: str) -> PreTrainedTokenizerFast:
    """From tokenizer.json, as AutoTokenizer gives SigLIP 1 a SentencePiece tokenizer, which has no JSON form."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(name)
    # SigLIP 2 was trained on lowercase text, but its tokenizer.json keeps the case.
    backend = tokenizer.backend_tokenizer
    steps = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
    return tokenizer


def serialize_tokenizer(tokenizer: PreTrainedTokenizerFast) -> str:
    return tokenizer.backend_tokenizer.to_str()


def deserialize_tokenizer(serialized: str) -> Tokenizer:
    tokenizer = Tokenizer.from_str(serialized)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def split_word_tokens(text: str) -> list[str]:
    """The tokens that `train_word_tokenizer` takes from `text`."""
    normalized = normalizers.BertNormalizer().normalize_str(text)
    return [token for token, _ in pre_tokenizers.BertPreTokenizer().pre_tokenize_str(normalized)]


def train_word_tokenizer(questions: Sequence[str], vocabulary_size: int) -> str:
    """A serialized word-level tokenizer, for a randomly initialized encoder."""
    tokenizer = Tokenizer(models.WordLevel(unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    trainer = trainers.WordLevelTrainer(
        vocab_size=vocabulary_size, special_tokens=[*SPECIAL_TOKENS], show_progress=False
    )
    tokenizer.train_from_iterator(questions, trainer)
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer.to_str()
