"""The expected figures are those of rouge-score 0.1.2, sacreBLEU 2.6 and seqeval 1.2.2."""

import pytest
from data.probe import probe

PAIRS = [
    [
        "The keepers were lighting the lamps. Ships passed, safely!",
        "The keeper lights the lamp at 6.30. Ships pass safely.",
    ],
    ["It cost $1,250.50 (10-12%) &amp; more", "It costs $1,250.50, or 10-12% & more."],
    ["", "Nothing was generated."],
    ["relational generalizations dying happily", "relate generally die happy"],
]


@pytest.mark.parametrize(
    ("pairs", "rouge1", "rouge2", "bleu"),
    [
        (PAIRS, 60.972222, 46.180556, 12.948103),
        (PAIRS[:1], 80, 55.555556, 8.516593),
        (PAIRS[3:], 75, 66.666667, 0),
    ],
)
def test_rouge_and_bleu(pairs, rouge1, rouge2, bleu):
    scores = probe(score=pairs)
    assert [scores["rouge1"], scores["rouge2"], scores["bleu"]] == pytest.approx([rouge1, rouge2, bleu])


def test_only_rouge_lsum_forgives_the_order_of_sentences():
    scores = probe(score=[["a b c. d e", "d e. a b c"]])
    assert (scores["rougeL"], scores["rougeLsum"]) == pytest.approx((60, 100))


@pytest.mark.parametrize(
    ("tags", "entities"),
    [
        ("B-A I-A O I-A B-A B-B I-A", [["A", 0, 2], ["A", 3, 4], ["A", 4, 5], ["B", 5, 6], ["A", 6, 7]]),
        ("S-A S-A B-A E-A I-A E-B", [["A", 0, 1], ["A", 1, 2], ["A", 2, 4], ["A", 4, 5], ["B", 5, 6]]),
        ("O B-A-x I-A-x O", [["A-x", 1, 3]]),
    ],
)
def test_entities(tags, entities):
    classes = sorted(set(tags.split()))
    assert probe(classes=classes, entities=[[classes.index(tag) for tag in tags.split()]]) == [entities]
