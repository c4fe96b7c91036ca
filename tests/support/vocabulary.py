"""Small real tokenizers, with a token of its own for each piece of a script."""

import json
import string

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer

BOS, END, END_OF_TEXT, TURN = "<s>", "<|im_end|>", "<|endoftext|>", "<|im_start|>"
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)

# Two tokens can't share a spelling, so a piece whose spelling is taken gains this and a number.
# The decoder drops both.
_TAG = "\ue000"
_VISIBLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_LETTERS = {byte: chr(byte) for byte in _VISIBLE_BYTES} | {
    byte: chr(256 + n) for n, byte in enumerate(b for b in range(256) if b not in _VISIBLE_BYTES)
}


def build_tokenizer(pieces=(), *, sentencepiece=False, bos=False, extra_special=(), added=(), corpus=""):
    """The tokenizer and each piece's id. No text encodes to such an id, but for added and special tokens."""
    special = [END_OF_TEXT, TURN, END, BOS, *extra_special]
    vocab, merges = _sentencepiece_vocabulary() if sentencepiece else _byte_vocabulary(corpus)
    spellings = []
    for piece in pieces:
        spelling = piece
        if piece not in (*special, *added):
            spelling = _spell(piece, sentencepiece)
            if spelling in vocab or len(spelling) == 1:
                spelling += f"{_TAG}{len(vocab)}"
            vocab[spelling] = len(vocab)
        spellings.append(spelling)

    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=sentencepiece))
    _set_pipeline(tokenizer, sentencepiece, tagged=any(_TAG in spelling for spelling in spellings))
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in added])
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{BOS} $A", special_tokens=[(BOS, tokenizer.token_to_id(BOS))]
        )
    return tokenizer, [tokenizer.token_to_id(spelling) for spelling in spellings]


def save_tokenizer(tokenizer, folder, chat_template):
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": BOS,
        "eos_token": END,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    if chat_template is not None:
        config["chat_template"] = chat_template
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _byte_vocabulary(corpus):
    """Byte b is token b; then come the merges that make each word of `corpus` one token."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if corpus:
        learner.train_from_iterator([corpus], BpeTrainer(show_progress=False))
    merges = [tuple(pair) for pair in json.loads(learner.to_str())["model"]["merges"]]
    return _numbered([*(_BYTE_LETTERS[byte] for byte in range(256)), *map("".join, merges)]), merges


def _sentencepiece_vocabulary():
    letters = "▁" + string.ascii_letters + string.digits + string.punctuation
    return _numbered([*(f"<0x{byte:02X}>" for byte in range(256)), *letters]), []


def _numbered(spellings):
    return {spelling: token for token, spelling in enumerate(dict.fromkeys(spellings))}


def _spell(piece, sentencepiece):
    if not sentencepiece:
        return "".join(_BYTE_LETTERS[byte] for byte in (piece.encode() if isinstance(piece, str) else piece))
    if isinstance(piece, str):
        return piece.replace(" ", "▁")
    if len(piece) != 1:
        raise ValueError("SentencePiece has byte tokens of one byte only")
    return f"<0x{piece[0]:02X}>"


def _set_pipeline(tokenizer, sentencepiece, tagged):
    untag = [decoders.Replace(Regex(f"{_TAG}[0-9]+"), "")] if tagged else []
    if sentencepiece:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        tokenizer.decoder = decoders.Sequence([*untag, *steps])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        bytewise = decoders.ByteLevel()
        tokenizer.decoder = decoders.Sequence([*untag, bytewise]) if untag else bytewise
