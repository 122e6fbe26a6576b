import pytest
import tokenizers
from data.probe import QUICKSTART

pytest.register_assert_rewrite("data.texts")


@pytest.fixture(scope="session")
def byte_level():
    """The quick start's tokenizer."""
    return tokenizers.ByteLevelBPETokenizer(str(QUICKSTART / "vocab.json"), str(QUICKSTART / "merges.txt"))


@pytest.fixture(scope="session")
def bert_folder(tmp_path_factory):
    """Holds a vocab.txt, and nothing else."""
    folder = tmp_path_factory.mktemp("bert")
    tokenizer = tokenizers.BertWordPieceTokenizer()
    tokenizer.train([str(QUICKSTART / "text.txt")], vocab_size=400, show_progress=False)
    tokenizer.save_model(str(folder))
    return folder


@pytest.fixture
def word_piece(bert_folder):
    wrapper = tokenizers.BertWordPieceTokenizer(str(bert_folder / "vocab.txt"))
    return tokenizers.Tokenizer.from_str(wrapper.to_str())
