"""Token ids must equal those of the `tokenizers` library."""

import csv
import json
import random
import shutil

import pytest
from data.probe import QUICKSTART, Refused, probe, write
from support.jobs import shared
from tokenizers import AddedToken, Regex, Tokenizer, models, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre
from tokenizers import processors as post

AWKWARD = [
    "",
    " ",
    "  two  spaces \t tab\n\nlines \r\n end  ",
    "It's we'll I'M they'RE don't 'tis",
    "Caf\xe9 cafe\u0301 \u0130stanbul \u1e9e \u039f\u0394\u039f\u03a3 \u01c5 \ufb01n \u2460 \u212b \uff21",
    "\u4e2d\u6587abc \u304c\u30ac \ud55c\uae00 \U00020000 \uf900",
    "\u0645\u064e\u0631\u0652\u062d\u064e\u0628\u064b \u0928\u092e\u0938\u094d\u0924\u0947 \u0663\u0664",
    "\U0001f469\u200d\U0001f52c \u2764\ufe0f \U0001fae0 a\u0323\u0307\u0301 q\u0307\u0323",
    "nul\0 bell\a del\x7f \ufffd soft\xadhyphen \u200b \ufeff \ue000 \U000e0001",
    "later than Unicode 8: a\u061d a\u0890 a\u1885 a\u2e4c, or changed: a\u166d a\u1734",
    "\xa0 \x85 \x1c \u180e \u2003 \u2028\u3000 x",
    "$3.14^2 <= 1,000,000 \u20ac... \xbf\xab\u2014\xbb? a_b --- \xb2\xbd",
    "[CLS] a[SEP]b [mask] [MASK] <|endoftext|>x <mask>  y  <mask> the keepers Keeper shopkeeper keeper",
    "a" * 100 + " " + "a" * 101 + " " + "the" * 700 + " " * 300,
]
SENTENCES = (QUICKSTART / "text.txt").read_text().splitlines()
SPECIAL = ["[UNK]", "[CLS]", "[SEP]", "[MASK]"]
BYTES = pre.ByteLevel(add_prefix_space=False)
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


def mixtures(count=150):
    """Scraps of the awkward texts, joined at random."""
    chance = random.Random(0)
    source = " ".join(AWKWARD[:-1])
    starts = [chance.choices(range(len(source)), k=8) for _ in range(count)]
    return ["".join(source[at : at + chance.randint(1, 9)] for at in group) for group in starts]


TEXTS = AWKWARD + SENTENCES[:20] + mixtures()
PAIRS = list(zip(TEXTS[:40], reversed(TEXTS), strict=False))


def assert_same(folder, reference, texts=TEXTS + PAIRS, **options):
    ours = probe(tokenizer=folder, texts=texts, **options)
    for text, ids, types, theirs in zip(
        texts, ours["ids"], ours["types"], reference.encode_batch(texts), strict=True
    ):
        assert (ids, types) == (theirs.ids, theirs.type_ids), ascii(text)


def trained(model=None, trainer=None, **stages):
    tokenizer = Tokenizer(model or models.BPE(unk_token="[UNK]"))
    for name, stage in stages.items():
        setattr(tokenizer, name, stage)
    trainer = trainer or trainers.BpeTrainer(vocab_size=900, special_tokens=SPECIAL, show_progress=False)
    tokenizer.train_from_iterator(SENTENCES[:30] + AWKWARD[:-1] * 3, trainer)
    return tokenizer


def check_saved(tokenizer, folder):
    tokenizer.save(str(folder / "tokenizer.json"))
    assert_same(folder, tokenizer)


@pytest.mark.parametrize(
    "normalizer",
    [
        norm.BertNormalizer(),
        norm.BertNormalizer(lowercase=False),
        norm.BertNormalizer(clean_text=False, handle_chinese_chars=False, strip_accents=False),
        norm.NFC(),
        norm.NFKC(),
        norm.NFKD(),
        norm.Sequence([norm.NFD(), norm.Lowercase(), norm.StripAccents()]),
        norm.Sequence([norm.Strip(), norm.Replace(Regex(r"\s+"), " "), norm.Replace("e", "EE")]),
        norm.Prepend("_"),
    ],
    ids=str,
)
def test_normalizers(normalizer, tmp_path):
    check_saved(trained(normalizer=normalizer, pre_tokenizer=BYTES), tmp_path)


@pytest.mark.parametrize(
    "pre_tokenizer",
    [
        pre.BertPreTokenizer(),
        pre.ByteLevel(add_prefix_space=True),
        pre.ByteLevel(use_regex=False),
        pre.Whitespace(),
        pre.Sequence([pre.WhitespaceSplit(), pre.Digits(individual_digits=True)]),
        pre.Digits(),
        pre.Sequence([pre.Split(Regex(LLAMA3_WORDS), "isolated"), pre.ByteLevel(False, use_regex=False)]),
        pre.Split(Regex(r"\p{L}+"), "removed", invert=True),
        *(pre.Punctuation(how) for how in ["removed", "merged_with_previous", "contiguous"]),
        pre.Split(" ", "merged_with_next"),
    ],
    ids=str,
)
def test_pre_tokenizers(pre_tokenizer, tmp_path):
    check_saved(trained(pre_tokenizer=pre_tokenizer), tmp_path)


@pytest.mark.parametrize(
    "processor",
    [
        post.BertProcessing(("[SEP]", 2), ("[CLS]", 1)),
        post.RobertaProcessing(("[SEP]", 2), ("[CLS]", 1)),
        post.ByteLevel(),
        post.Sequence(
            [post.ByteLevel(), post.TemplateProcessing("$A [SEP]", "$B:1 [SEP]:1 $A", [("[SEP]", 2)])]
        ),
    ],
    ids=lambda processor: type(processor).__name__,
)
def test_post_processors(processor, tmp_path):
    check_saved(trained(pre_tokenizer=BYTES, post_processor=processor), tmp_path)


@pytest.mark.parametrize("kind", ["WordPiece", "WordLevel", "affixes", "fused", "no unknown", "whole words"])
def test_models(kind, tmp_path):
    options = {"vocab_size": 500, "special_tokens": SPECIAL, "show_progress": False}
    few_letters = trainers.BpeTrainer(limit_alphabet=40, **options)
    affixes = {"continuing_subword_prefix": "##", "end_of_word_suffix": "</w>"}
    model, trainer = {
        "WordPiece": (models.WordPiece(unk_token="[UNK]"), trainers.WordPieceTrainer(**options)),
        "WordLevel": (models.WordLevel(unk_token="[UNK]"), trainers.WordLevelTrainer(**options)),
        "affixes": (models.BPE(unk_token="[UNK]"), trainers.BpeTrainer(**affixes, **options)),
        "fused": (models.BPE(unk_token="[UNK]", fuse_unk=True), few_letters),
        "no unknown": (models.BPE(), few_letters),
        "whole words": (models.BPE(ignore_merges=True), few_letters),
    }[kind]
    check_saved(trained(model, trainer, pre_tokenizer=pre.WhitespaceSplit()), tmp_path)


def test_added_tokens(tmp_path):
    tokenizer = trained(normalizer=norm.Lowercase(), pre_tokenizer=pre.ByteLevel(add_prefix_space=True))
    tokenizer.add_special_tokens([AddedToken("<mask>", lstrip=True, rstrip=True, normalized=False)])
    tokenizer.add_tokens([AddedToken("Keeper", single_word=True), "--", "---", "CAF\xc9"])
    check_saved(tokenizer, tmp_path)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("max_length", [4, 10, 11])
def test_the_longer_text_is_cut_first(word_piece, bert_folder, tmp_path, max_length, side):
    shutil.copy(bert_folder / "vocab.txt", tmp_path)
    write(tmp_path / "tokenizer_config.json", [{"truncation_side": side}])
    word_piece.enable_truncation(max_length, direction=side)
    texts = [" ".join(SENTENCES[2].split()[:count]) for count in range(13)]
    assert_same(tmp_path, word_piece, texts + [(a, b) for a in texts for b in texts], max_length=max_length)


@pytest.mark.parametrize(
    ("files", "settings"),
    [
        ("vocab.txt", {"tokenizer_class": "BertTokenizer"}),
        ("vocab.txt", {"tokenizer_class": "BertTokenizer", "do_lower_case": False, "strip_accents": True}),
        ("tokenizer.json", {"tokenizer_class": "BertTokenizer", "do_lower_case": False}),
        ("tokenizer.json", {"tokenizer_class": "PreTrainedTokenizerFast", "do_lower_case": False}),
        ("vocab.json", {"tokenizer_class": "GPT2Tokenizer"}),
        ("vocab.json", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True, "add_bos_token": True}),
        (
            "vocab.json",
            {
                "tokenizer_class": "GPT2Tokenizer",
                "pad_token": "<mask>",
                "added_tokens_decoder": {"512": {"content": "<mask>", "lstrip": True, "special": True}},
            },
        ),
    ],
)
def test_the_settings_apply_as_in_transformers(files, settings, word_piece, bert_folder, tmp_path):
    from transformers import AutoTokenizer

    if files == "tokenizer.json":
        word_piece.save(str(tmp_path / files))
    elif files == "vocab.txt":
        shutil.copy(bert_folder / files, tmp_path)
    else:
        shutil.copy(QUICKSTART / files, tmp_path)
        shutil.copy(QUICKSTART / "merges.txt", tmp_path)
    write(tmp_path / "tokenizer_config.json", [settings])
    assert_same(tmp_path, AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"normalizer": {"type": "Precompiled"}}, 'normalizer "Precompiled" is not supported'),
        ({"pre_tokenizer": {"type": "Metaspace"}}, 'pre_tokenizer "Metaspace" is not supported'),
        ({"model": {"type": "Unigram", "vocab": [["a", 0.0]]}}, 'model "Unigram" is not supported'),
        ({"model": {"type": "BPE", "vocab": {}, "merges": [], "dropout": 0.1}}, '"dropout" is not supported'),
        ({"model": {"type": "BPE", "vocab": {"a": 0}, "merges": ["a a"]}}, '"aa", which is not in its vocab'),
        ({"model": 3}, "is damaged"),
    ],
)
def test_what_cannot_be_matched_is_refused_by_name(change, message, word_piece, tmp_path):
    write(tmp_path / "tokenizer.json", [json.loads(word_piece.to_str()) | change])
    with pytest.raises(Refused, match=message):
        probe(tokenizer=tmp_path, texts=["a"])


@pytest.mark.parametrize("model", ["distilbert/distilbert-base-uncased", "distilbert/distilgpt2"])
def test_real_tokenizers_on_every_row_of_real_data(model, tmp_path):
    import huggingface_hub

    texts = shared("data", "tinyshakespeare.txt").read_text().splitlines(keepends=True)
    for name in ["banking77_train.csv", "banking77_test.csv"]:
        with shared("data", name).open(newline="", encoding="utf-8") as file:
            texts += [row["text"] for row in csv.DictReader(file)]
    older = ["vocab.txt"] if "uncased" in model else ["vocab.json", "merges.txt"]
    try:
        paths = [huggingface_hub.hf_hub_download(model, name) for name in ["tokenizer.json", *older]]
    except OSError as error:
        pytest.skip(f"needs the model hub: {error}")
    reference = Tokenizer.from_file(paths[0])
    for path in paths[1:]:
        shutil.copy(path, tmp_path)
    assert_same(tmp_path, reference)
    shutil.copy(paths[0], tmp_path)
    assert_same(tmp_path, reference, texts + TEXTS + PAIRS)
