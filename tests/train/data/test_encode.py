"""From rows to tokens, with real tokenizers of each kind."""

import re

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast, PythonBackend

from tests.needs import need_model
from tests.support.chats import assistant, bytes_and, encode, encoder_for, shown, user
from uniorch.train.data.encode import Encoder
from uniorch.train.data.rows import IGNORED, RowError, TextRow, TokenRow, parse_row

CHAT = [user("Say yes."), assistant("yes"), user("yes or no?"), assistant("no, naïve 🌊 日本")]
BODY = "{{ ' ' + m.content + eos_token }}"
MARKED = (
    "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}{% generation %}" + BODY + "{% endgeneration %}"
    "{% else %}" + BODY + "{% endif %}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
UNMARKED = re.sub(r"\{% (end)?generation %\}", "", MARKED)


class WithoutOffsets(PythonBackend):
    """A slow tokenizer with the tokens of a fast one."""

    def __init__(self, fast):
        self.fast, self.characters = fast, 0
        super().__init__(eos_token=fast.eos_token, chat_template=fast.chat_template)

    @property
    def vocab_size(self):
        return len(self.fast)

    def get_vocab(self):
        return self.fast.get_vocab()

    def encode(self, text, **options):
        self.characters += len(text)
        return self.fast.encode(text, **options)


def sentencepiece(scheme="first"):
    core = Tokenizer(models.Unigram())
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    core.decoder = decoders.Metaspace(prepend_scheme="never")
    texts = [f"{each['role']}: {each['content']}" for each in CHAT] * 20
    core.train_from_iterator(
        texts, trainers.UnigramTrainer(vocab_size=60, special_tokens=["<s>", "</s>", "<unk>"], unk_token="<unk>")
    )
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


@pytest.fixture(
    scope="module", params=["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "first", "always"]
)
def tokenizer(request):
    name = request.param
    tokenizer = AutoTokenizer.from_pretrained(need_model(name)) if "/" in name else sentencepiece(name)
    tokenizer.chat_template = UNMARKED
    return tokenizer


@pytest.mark.parametrize("slow", [False, True])
def test_a_token_that_reaches_into_an_answer_is_a_target(tokenizer, slow):
    right = tokenizer.apply_chat_template(CHAT, chat_template=MARKED, return_assistant_tokens_mask=True)
    encoded = encode(WithoutOffsets(tokenizer) if slow else tokenizer, {"messages": CHAT})
    assert encoded.input_ids.tolist() == right["input_ids"]
    found, marked = (
        encoded.labels[encoded.labels != IGNORED],
        encoded.input_ids[list(map(bool, right["assistant_masks"]))],
    )
    # The prompt here ends in a space, which the marks include. It is a target only as part of a word's token.
    assert [token for token in found if tokenizer.decode(token) != " "] == [
        token for token in marked if tokenizer.decode(token) != " "
    ]
    assert tokenizer.decode(found).strip().startswith(f"yes{tokenizer.eos_token}")


def test_a_slow_tokenizer_reads_a_long_chat_a_few_times(tokenizer):
    slow = WithoutOffsets(tokenizer)
    encoded = encode(slow, {"messages": CHAT * 50})
    assert (encoded.labels == encode(tokenizer, {"messages": CHAT * 50}).labels).all()
    assert slow.characters < 15 * len(tokenizer.apply_chat_template(CHAT * 50, tokenize=False))


def test_a_tokenizer_written_in_python():
    tokenizer = ByT5Tokenizer(chat_template=UNMARKED)
    assert re.findall("«(.*?)»", shown(tokenizer, encode(tokenizer, {"messages": CHAT}))) == [
        "yes</s>",
        "no, naïve 🌊 日本</s>",
    ]


def test_a_completion_that_begins_within_a_token():
    tokenizer = AutoTokenizer.from_pretrained(need_model("distilbert/distilgpt2"))
    for prompt, completion, right in [
        ("The answer is ", "seven", "The answer is« seven<|endoftext|>»"),
        ("Count:", "   one", "Count:«   one<|endoftext|>»"),
        ("Count:  ", "\none", "Count:  «\none<|endoftext|>»"),
        ("Say nothing.", "", "Say nothing.«<|endoftext|>»"),
    ]:
        assert shown(tokenizer, encode(tokenizer, {"prompt": prompt, "completion": completion})) == right


def test_plain_text_has_the_tokenizers_ids_whatever_it_was_set_to(tokenizer):
    right = [*tokenizer.encode("yes or no?"), tokenizer.eos_token_id]
    encoder = encoder_for(tokenizer)
    encoder.encode([TextRow("no")])
    tokenizer("yes", truncation=True, max_length=2)
    [whole, empty] = encoder.encode([TextRow("yes or no?"), TextRow("")])
    assert whole.input_ids.tolist() == whole.labels.tolist() == right
    assert whole.packs
    assert not len(empty.input_ids)


@pytest.mark.parametrize(
    ("row", "right", "released"),
    [
        (TextRow("a"), "<bos>a<eos>", "<bos>a<eos>"),
        (TextRow("<bos>a<eos>\n"), "<bos>a<eos>\n", "<bos><bos>a<eos>\n<eos>"),
        (TextRow("a<end>"), "<bos>a<end>", "<bos>a<end><eos>"),
        (TextRow("a", ends=False), "<bos>a", "<bos>a"),
        (TextRow("a", starts=False), "a<eos>", "a<eos>"),
    ],
)
def test_text_has_one_bos_and_one_stop_token(row, right, released):
    tokenizer = bytes_and(["<end>"], bos="<bos>")
    for as_released, text in ((False, right), (True, released)):
        [encoded] = encoder_for(tokenizer, ["<end>"], as_released=as_released).encode([row])
        assert tokenizer.decode(encoded.input_ids) == text


def test_a_released_run_keeps_its_targets_at_the_end_of_a_prompt():
    """Before a letter, this tokenizer takes two line breaks as two tokens, and as one at the end of a text."""
    tokenizer = AutoTokenizer.from_pretrained(need_model("HuggingFaceTB/SmolLM2-135M-Instruct"))
    row = parse_row({"prompt": "Answer:\n\n", "completion": "yes"})
    for as_released, targets in ((False, "yes<|im_end|>"), (True, "\n\nyes<|im_end|>")):
        [encoded] = encoder_for(tokenizer, [], as_released=as_released).encode([row])
        assert tokenizer.decode(encoded.labels[encoded.labels != IGNORED]) == targets


def test_rows_of_tokens_need_no_tokenizer():
    [encoded] = Encoder(None, 10, ()).encode([TokenRow([1, 2], [IGNORED, 2])])
    assert (encoded.input_ids.tolist(), encoded.labels.tolist(), encoded.packs) == ([1, 2], [IGNORED, 2], False)


@pytest.mark.parametrize(
    "record",
    [
        {"input_ids": [1, 2**70]},
        {"input_ids": [1, 2], "labels": [1, 200]},
        {"text": "a"},
        {"prompt": "", "completion": "a"},
    ],
)
def test_a_token_outside_the_vocabulary_names_its_row(record):
    with pytest.raises(RowError, match="outside the model's vocabulary of 200") as caught:
        Encoder(bytes_and, 200, ()).encode([TokenRow([1], [1]), parse_row(record)])
    assert caught.value.index == 1
