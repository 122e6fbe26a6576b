"""A job reads its files as people save them."""

import gzip

import pytest
from support.jobs import ROOT, Job, write_config


def test_parquet_shards_and_a_spreadsheets_export_give_the_same_losses(tmp_path):
    pa = pytest.importorskip("pyarrow")
    pq = pytest.importorskip("pyarrow.parquet", exc_type=ImportError)
    rows = [{"text": f"caf\xe9 {i}; NA", "label": i / 4} for i in range(12)]
    for shard in range(3):
        pq.write_table(
            pa.Table.from_pylist(rows[4 * shard : 4 * shard + 4]), tmp_path / f"train-{shard}.parquet"
        )
    lines = ["Export;", " LABEL;Text", *(f'{row["label"]};"{row["text"]}"'.replace(".", ",") for row in rows)]
    (tmp_path / "train.csv.gz").write_bytes(gzip.compress("\r\n".join(lines).encode("cp1252")))

    keys = {
        "model_name_or_path": write_config(tmp_path / "model", vocab_size=512),
        "tokenizer_name": ROOT / "configs/quickstart",
        "task": "regression",
        "data_cache_dir": tmp_path / "cache",
        "max_steps": 3,
    }
    shards = Job(tmp_path / "shards", train_file="../train-*.parquet", **keys).train()
    export = Job(tmp_path / "export", train_file="../train.csv.gz", **keys).train()
    assert len(shards.metrics()) == 3
    assert shards.metrics("loss") == export.metrics("loss")
    assert export.console.count("Windows-1252") == 1
    assert len(list((tmp_path / "cache").iterdir())) == 2
