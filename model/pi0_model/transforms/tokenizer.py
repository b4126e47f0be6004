"""The text tokenizer: a SentencePiece model or a Hugging Face tokenizer.json."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

import sentencepiece
import tokenizers

from pi0_model.errors import SetupError

FILE_NAMES = ("tokenizer.model", "paligemma_tokenizer.model", "tokenizer.json")


@dataclass(frozen=True)
class Tokenizer:
    path: Path
    vocabulary: int  # without added tokens, such as PaliGemma's <image>
    # BOS first, no EOS. Text that looks like a control token stays text.
    encode: Callable[[str], list[int]]
    eos: int | None
    content: bytes = field(repr=False)  # the file, as it was loaded


def file_in(folder: Path) -> Path | None:
    return next((folder / name for name in FILE_NAMES if (folder / name).is_file()), None)


def load_tokenizer(path: Path) -> Tokenizer:
    file = file_in(path) if path.is_dir() else path
    if file is None or not file.is_file():
        raise SetupError(
            f"no tokenizer at {path}: expected a .model file, or a folder with one of "
            f"{', '.join(FILE_NAMES)}"
        )
    try:
        return replace(_parsed(file.read_bytes(), is_json=file.suffix == ".json"), path=file)
    except Exception as error:  # tokenizers raises the base class
        raise SetupError(f"{file} is not a usable tokenizer: {error}") from error


@lru_cache(4)  # policies mostly have the same one, and parsing stops every other thread
def _parsed(content: bytes, is_json: bool) -> Tokenizer:
    return _from_json(content) if is_json else _from_sentencepiece(content)


def _from_sentencepiece(content: bytes) -> Tokenizer:
    processor = sentencepiece.SentencePieceProcessor(model_proto=content, add_bos=True)
    processor.encode("")  # fails if there is no BOS
    return Tokenizer(Path(), processor.vocab_size(), processor.encode, processor.eos_id(), content)


def _from_json(content: bytes) -> Tokenizer:
    backend = tokenizers.Tokenizer.from_buffer(content)
    # A saved tokenizer remembers the padding and truncation of its last call.
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = True
    bos = backend.token_to_id("<bos>")
    if bos is None:
        raise ValueError("it has no <bos> token")
    return Tokenizer(
        Path(),
        backend.get_vocab_size(with_added_tokens=False),
        lambda text: [bos, *backend.encode(text, add_special_tokens=False).ids],
        backend.token_to_id("<eos>"),
        content,
    )
