"""Writes arithmetic problems beside this file, with the columns of verl's data sets."""

import math
import operator
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

KINDS = {
    "products": ("What is {} times {}?", operator.mul),
    "multiples": ("What is the least common multiple of {} and {}?", math.lcm),
}
INSTRUCTION = "Show your working, and end with a line of the form `#### NUMBER`."


def rows(source, split, pairs):
    question, solve = KINDS[source]
    return [
        {
            "data_source": source,
            "prompt": [{"role": "user", "content": f"{question.format(*pair)} {INSTRUCTION}"}],
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": str(solve(*pair))},
            "extra_info": {"split": split, "index": index},
        }
        for index, pair in enumerate(pairs)
    ]


def main(train=2000, test=200):
    folder = Path(__file__).parent
    pairs = random.Random(0).sample([(a, b) for a in range(100, 1000) for b in range(12, 100)], test + train)
    training = [row for source in KINDS for row in rows(source, "train", pairs[test:])]
    pq.write_table(pa.Table.from_pylist(training), folder / "train.parquet")
    for source in KINDS:
        pq.write_table(pa.Table.from_pylist(rows(source, "test", pairs[:test])), folder / f"{source}.parquet")


if __name__ == "__main__":
    main()
