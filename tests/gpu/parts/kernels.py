"""The tests of tests/ops, on the device."""

from functools import partial
from pathlib import Path

from gpu.commands import GoogleTest
from gpu.host import Host
from gpu.runner import Check

MOST_SHARES = 4


def run_share(host: Host, index: int, shares: int, folder: Path) -> str:
    # These two have no cases on a GPU, and so no place in a rehearsal.
    pattern = f"*/{host.device}-Attention.*:CpuMatmul.*"
    share = {"GTEST_SHARD_INDEX": str(index), "GTEST_TOTAL_SHARDS": str(shares)}
    return GoogleTest("ops_test", pattern, folder / "results.json", host.environment | share).finish()


def checks(host: Host) -> list[Check]:
    shares = min(host.jobs, MOST_SHARES)
    return [
        Check(f"ops_test, share {index + 1} of {shares}", partial(run_share, host, index, shares))
        for index in range(shares)
    ]
