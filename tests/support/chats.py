"""Small tokenizers for chat templates, and encoded rows as text with their targets between « and »."""

import itertools

from tokenizers import processors

from uniorch.train.data.encode import Encoder
from uniorch.train.data.rows import IGNORED, parse_row
from uniorch.train.data.tokenizer import byte_tokenizer


def bytes_and(specials=(), template=None, bos=None):
    """One token for each byte and each of the specials. Its EOS is <eos>."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<eos>"} | ({"bos_token": bos} if bos else {}))
    tokenizer.add_tokens(list(specials), special_tokens=True)
    tokenizer.chat_template = template
    if bos:
        opening = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=[(bos, tokenizer.bos_token_id)])
        tokenizer.backend_tokenizer.post_processor = opening
    return tokenizer


def encoder_for(tokenizer, stops=(), **options):
    return Encoder(lambda: tokenizer, len(tokenizer), tokenizer.convert_tokens_to_ids(list(stops)), **options)


def encode(tokenizer, record, stops=(), **options):
    [encoded] = encoder_for(tokenizer, stops, **options).encode([parse_row(record)])
    return encoded


def bracketed(tokenizer, ids, mask):
    pieces = []
    for is_target, run in itertools.groupby(zip(ids, mask, strict=True), key=lambda pair: bool(pair[1])):
        text = tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False)
        pieces.append(f"«{text}»" if is_target else text)
    return "".join(pieces)


def shown(tokenizer, encoded):
    mask = encoded.labels != IGNORED
    assert (encoded.labels[mask] == encoded.input_ids[mask]).all()
    return bracketed(tokenizer, encoded.input_ids.tolist(), mask)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(name="tide", arguments=None, number=1):
    function = {"name": name, "arguments": {"port": "north"} if arguments is None else arguments}
    return {"type": "function", "id": f"call{number:05}", "function": function}


def result(content, name="tide", number=1):
    return {"role": "tool", "name": name, "tool_call_id": f"call{number:05}", "content": content}
