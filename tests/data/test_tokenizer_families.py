"""The tokenizers of models that are not built in: their ids, and the texts that ids decode to."""

import io
import json
import random

import pytest
import sentencepiece
from data.probe import Refused, load, probe, unpadded, write
from data.served import assert_as_served, byte_level, word_piece
from data.test_list_tasks import LINES, WRITER, auto_tokenizer, targets
from data.texts import AWKWARD, PAIRS, SENTENCES, TEXTS
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

FAIRSEQ_TOKENS = ["<s>", "<pad>", "</s>", "<unk>"]
LANGUAGES = {
    "MBartTokenizer": ("mbart", "de_DE", "ro_RO"),
    "MBart50Tokenizer": ("mbart", "de_DE", "ro_RO"),
    "NllbTokenizer": ("m2m_100", "deu_Latn", "ron_Latn"),
}


def with_space_marks(kind, special):
    """Its stages are no class's, so that the ids show whose rules applied."""
    made = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True) if kind == "bpe" else models.Unigram())
    made.pre_tokenizer = pre_tokenizers.Metaspace()
    options = {"vocab_size": 400, "special_tokens": special, "show_progress": False}
    trainer = (
        trainers.BpeTrainer(**options)
        if kind == "bpe"
        else trainers.UnigramTrainer(unk_token="<unk>", **options)
    )
    made.train_from_iterator(SENTENCES[:100], trainer)
    made.normalizer = normalizers.Sequence(
        [normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]
    )
    made.pre_tokenizer = None
    made.decoder = decoders.Sequence(
        [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    made.post_processor = processors.TemplateProcessing(
        single=f"{special[0]} $A", pair=f"{special[0]} $A $B:1", special_tokens=[(special[0], 0)]
    )
    return made


def save(folder, made, model_type, **settings):
    made.save(str(folder / "tokenizer.json"))
    write(folder / "config.json", [{"model_type": model_type}])
    write(folder / "tokenizer_config.json", [settings])


def assert_same_texts(folder, reference):
    chance = random.Random(0)
    rows = reference(AWKWARD[:-1] + LINES)["input_ids"]
    rows += [chance.choices(range(len(reference)), k=12) for _ in range(100)]
    for tidy in (None, True):
        texts = reference.batch_decode(rows, skip_special_tokens=True, clean_up_tokenization_spaces=tidy)
        ours = probe(tokenizer=folder, decode=rows, tidy=bool(tidy))
        assert [text.strip() for text in ours] == [text.strip() for text in texts]


@pytest.mark.parametrize(
    ("model_type", "named", "make"),
    [
        ("bart", None, lambda: byte_level([*FAIRSEQ_TOKENS, "<mask>"])),
        ("bart", "BartTokenizer", lambda: byte_level([*FAIRSEQ_TOKENS, "<mask>"])),
        ("qwen3", "Qwen2Tokenizer", byte_level),
        ("qwen3", None, byte_level),
        ("modernbert", "BertTokenizer", word_piece),
        ("phi3", "LlamaTokenizer", lambda: with_space_marks("bpe", FAIRSEQ_TOKENS)),
        (
            "gemma3_text",
            "GemmaTokenizer",
            lambda: with_space_marks("bpe", ["<bos>", "<eos>", "<pad>", "<unk>"]),
        ),
        ("gemma2", None, lambda: with_space_marks("bpe", ["<bos>", "<eos>", "<pad>", "<unk>"])),
        ("mt5", None, lambda: with_space_marks("unigram", ["<pad>", "</s>", "<unk>"])),
    ],
)
def test_a_family(model_type, named, make, tmp_path):
    settings = {"tokenizer_class": named} if named else {}
    save(tmp_path, make(), model_type, extra_ids=0, **settings)
    reference = auto_tokenizer(tmp_path)
    assert_as_served(tmp_path, reference, TEXTS + PAIRS)
    assert_same_texts(tmp_path, reference)


def assert_same_translations(folder, reference, texts, **keys):
    rows = [{"source": a, "target": b} for a, b in zip(texts, reversed(texts), strict=True)]
    file = write(folder / "rows.jsonl", rows)
    data = load(
        file,
        WRITER | {"vocab_size": 2000},
        folder,
        test_file=file,
        max_seq_length=30,
        max_target_length=30,
        **keys,
    )
    theirs = reference(texts, text_target=texts[::-1], truncation=True, max_length=30)
    assert (unpadded(data["train"]), targets(data["train"])) == (theirs["input_ids"], theirs["labels"])
    return data


@pytest.mark.parametrize(
    ("name", "legacy"), [*((name, False) for name in LANGUAGES), ("NllbTokenizer", True)]
)
def test_language_tokens(name, legacy, tmp_path):
    model_type, source, target = LANGUAGES[name]
    made = with_space_marks("bpe" if name == "NllbTokenizer" else "unigram", FAIRSEQ_TOKENS)
    save(tmp_path, made, model_type, tokenizer_class=name, legacy_behaviour=legacy)
    auto_tokenizer(tmp_path).save_pretrained(tmp_path)
    reference = auto_tokenizer(tmp_path, src_lang=source, tgt_lang=target)
    texts = AWKWARD[1:] + LINES
    data = assert_same_translations(tmp_path, reference, texts, source_lang=source, target_lang=target)
    language = reference.convert_tokens_to_ids(target)
    assert data["start_id"] == (language if name == "MBartTokenizer" else -1)
    assert data["forced_first_id"] == (language if targets(data["train"])[0][0] == language else -1)
    assert_same_texts(tmp_path, reference)
    with pytest.raises(Refused, match="set source_lang and target_lang"):
        assert_same_translations(tmp_path, reference, texts)
    with pytest.raises(Refused, match=f'no token for the language "ro".*{target}'):
        assert_same_translations(tmp_path, reference, texts, source_lang=source, target_lang="ro")


def sentencepiece_model(lines):
    out = io.BytesIO()
    options = {"vocab_size": 200, "hard_vocab_limit": False, "num_threads": 1, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=out, **options)
    return out.getvalue()


@pytest.mark.filterwarnings("ignore:Recommended")
def test_marian_splits_sources_and_targets_apart(tmp_path):
    pieces = ["</s>", "<unk>", ">>fra<<"]
    for name, lines in [
        ("source.spm", SENTENCES[:100]),
        ("target.spm", [line[::-1] for line in SENTENCES[:100]]),
    ]:
        model = sentencepiece.SentencePieceProcessor(str(write(tmp_path / name, sentencepiece_model(lines))))
        pieces += [model.id_to_piece(i) for i in range(3, len(model))]
    write(
        tmp_path / "vocab.json",
        json.dumps({piece: i for i, piece in enumerate(dict.fromkeys([*pieces, "<pad>"]))}),
    )
    write(tmp_path / "config.json", [{"model_type": "marian"}])
    reference = auto_tokenizer(tmp_path)
    texts = [">>fra<< The light.", *AWKWARD[1:], *LINES]
    labels = targets(assert_same_translations(tmp_path, reference, texts)["train"])[: len(LINES)]
    assert probe(tokenizer=tmp_path, decode=labels) == reference.batch_decode(
        labels, skip_special_tokens=True
    )
    write(tmp_path / "tokenizer_config.json", [{"separate_vocabs": True}])
    with pytest.raises(Refused, match="separate_vocabs, which is not supported"):
        assert_same_translations(tmp_path, reference, texts)


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("mbart", "sentencepiece.bpe.model"),
        ("m2m_100", "sentencepiece.bpe.model"),
        ("pegasus", "spiece.model"),
    ],
)
def test_a_sentencepiece_model_does_not_get_another_familys_rules(model_type, name, tmp_path):
    write(tmp_path / name, sentencepiece_model(LINES))
    write(tmp_path / "config.json", [{"model_type": model_type}])
    with pytest.raises(Refused, match=f"not supported with only {name}"):
        probe(tokenizer=tmp_path, texts=["a"])
