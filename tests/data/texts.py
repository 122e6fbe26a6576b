"""Texts on which tokenizers tend to differ, and the comparison."""

import random

from data.probe import QUICKSTART, probe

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
    "<s>a</s> b <unk> <pad>c <extra_id_1> \u2581mark\u2581 <0x41> <|im_start|>user\n<tool> 12345",
    "a" * 100 + " " + "a" * 101 + " " + "the" * 700 + " " * 300,
]
SENTENCES = (QUICKSTART / "text.txt").read_text().splitlines()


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
