"""Layout never changes the answer: a table of layouts, on random models, against the plain loop.

To add a feature, give it a column in `COLUMNS` with its default first, a name at the end of the
table's heading, and its effect in `test_law`. `test_the_table_has_every_pair` then fails and
proposes rows to append. The other rows and their models stay as they are.
"""

import math
import random

import jax
import numpy as np
import pytest
from fp8_reference import off_by
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec as P
from pairwise import Column, Table, describe
from random_models import (
    OPTIMIZERS,
    in_fp32,
    random_model,
    with_a_base,
    with_a_division,
    with_a_table,
)
from reference import TWO_CHUNKS, assert_law, make_engine, regression_batches, train


def can_tile(row):
    is_plain_zero3 = (row["stage"], row["model"], row["matmul"]) == (3, "plain", "wide")
    return is_plain_zero3 and devices_of(row) == row["replica"] * row["shard"] > row["replica"]


def can_unroll(row):
    is_whole = row["stage"] < 2 or row["shard"] * row["replica"] == 1
    stays = {row["params"], row["grads"], row["acts"]} == {"none"} and row["recompute"] != "full"
    is_by_rows = devices_of(row) == row["replica"] * row["shard"]
    return row["backend"] == "gpu" and is_whole and stays and is_by_rows


def is_pipeline(row):
    return row["pipe"] > 1


def has_offloaded_state(row):
    return {row["opt"], row["params"], row["grads"]} != {"none"}


STATELESS = "sgd/noisy/polyak"  # they keep no array for a parameter
COLUMNS = {
    "run": Column("thorough/always"),
    "backend": Column("cpu gpu"),  # whose program the simulated devices run
    "stage": Column("0 1 2 3"),
    # The others' updates are element-wise, reduce, branch, and run on gathered tensors.
    "optimizer": Column(
        f"{STATELESS} momentum/adamw lamb/adafactor/clipped/partition multi_steps muon"
    ),
    "model": Column("chain plain"),
    # The mesh
    "pipe": Column("1 2 3/4"),
    "replica": Column("1 2"),
    "shard": Column("1 2/4/6/8 3/5/7"),
    "tensor": Column("1 2"),
    "expert": Column("1 2/4"),  # above 1, the model has experts
    "context": Column("1 2/3/4"),  # above 1, its rows have tokens
    "schedule": Column("1f1b interleaved/zbv zero_bubble gpipe", is_pipeline),
    "split": Column("cost parameters uniform", is_pipeline),
    # The rows of a micro-batch, and each device's micro-batches
    "micro": Column("1 2/3"),
    "accum": Column("1 2/3/4/5/6/7"),
    "recompute": Column("none matmuls full"),
    "overlap": Column("off on auto"),
    "unroll": Column("no yes", can_unroll),
    "clip": Column("no yes"),
    "frozen": Column("no yes"),
    "base": Column("wide nf4/int8"),  # precision.frozen
    "calibrated": Column("no yes", lambda row: row["base"] != "wide"),
    "matmul": Column("wide fp8"),
    "moments": Column("fp32 bf16/int8", lambda row: row["optimizer"] not in STATELESS.split("/")),
    "master": Column("fp32 bf16"),  # with it, the weights are read in bf16 too
    "table": Column("none tiled", can_tile),
    "whole": Column("no yes", lambda row: row["stage"] == 3),  # zero.keep_whole_below
    # Offload
    "opt": Column("none cpu nvme"),
    "params": Column("none cpu nvme", lambda row: row["stage"] == 3),
    "grads": Column("none cpu"),
    "acts": Column("none cpu"),
    "update": Column("device host", lambda row: row["opt"] == "cpu"),
    "ratio": Column("all half", lambda row: row["opt"] != "none"),
    "slices": Column("large small", has_offloaded_state),
    "buffer": Column("no yes", lambda row: "nvme" in (row["opt"], row["params"])),
}
# Besides the pairs, every mix of these columns' values has a row, whatever their groups.
IN_FULL = [("optimizer", "stage"), ("shard", "stage"), ("schedule", "stage", "backend")]


def devices_of(row):
    return math.prod(
        row[axis] for axis in ("pipe", "replica", "shard", "expert", "context", "tensor")
    )


def can_run(row):
    """On a CPU, overlap=auto would be overlap=off again."""
    return devices_of(row) <= 8 and (row["backend"], row["overlap"]) != ("cpu", "auto")


def tries_together(row, names):
    """To offload an optimizer without state says nothing of offload beside a third feature."""
    is_idle = row["optimizer"] in STATELESS.split("/") and names & {"opt", "update", "ratio"}
    return "optimizer" in names or not is_idle


# A dot, or nothing, is the column's default. A row's number is the seed of its model.
CASES = """
case run    backend stage optimizer   model pipe replica shard tensor schedule    split      micro accum recompute overlap clip frozen whole opt  params grads acts update ratio slices buffer expert context base calibrated matmul moments table master unroll
1    .      .       .     .           .     .    .       .     .      .           .          .     3     full      on      yes
2    .      gpu     1     .           .     .    2       3     .      .           .          2     2     full      auto    .    yes    .     cpu  .      cpu   cpu  .      .     small
3    .      .       2     .           .     .    .       5     .      .           .          2     3
4    .      gpu     3     .           .     4    .       .     .      .           .          3     2     matmuls   on      .    yes
5    .      .       3     momentum    plain .    .       2     .      .           .          3     2     full      .       .    yes
6    always gpu     1     momentum    .     .    .       4     .      .           .          2     2     matmuls   .       .    .      .     cpu  .      .     .    host   half  small
7    .      .       2     momentum    .     4    .       .     .      .           .          3     .     full      .       .    .      .     nvme .      .     .    .      .     .      yes
8    always gpu     3     multi_steps plain .    .       5     .      .           .          3     .     .         auto    .    .      .     .    nvme   .     .    .      .     small  yes
9    .      gpu     .     adamw       .     .    .       3     2      .           .          2     .     .         auto    .    .      .     .    .      cpu   .    .      .     small
10   .      .       1     adamw       .     3    .       .     .      interleaved .          .     .     full      .       yes  yes    .     cpu  .      .     .    host   .     small
11   always gpu     2     adamw       plain 3    .       .     .      .           .          .     .     matmuls   on      .    .      .     cpu  .      cpu   cpu  .      half  small
12   always .       3     adamw       .     .    .       .     .      .           .          3     .     .         .       .    .      yes   .    cpu    .     cpu  .      .     small
13   .      gpu     .     lamb        plain .    .       4     .      .           .          3     3     full      auto    .    yes    .     cpu  .      .     .    host   half  small
14   always .       1     lamb        plain .    .       6     .      .           .          2     2     full      .       .    .      .     .    .      .     cpu
15   always gpu     2     lamb        .     .    .       8     .      .           .          3     .     .         auto    .    .      .     cpu  .      .     .    host
16   .      gpu     3     lamb        .     .    .       2     .      .           .          2     .     .         .       yes  yes    yes   cpu  cpu    .     .    host   .     small
17   .      .       .     adafactor   .     .    .       5     .      .           .          .     2     .         on      .    yes    .     cpu  .      cpu   cpu  host   .     small
18   .      gpu     1     adafactor   plain .    .       7     .      .           .          3     3     matmuls
19   .      .       2     adafactor   .     .    .       .     .      .           .          2     .     full      .       .    yes    .     cpu  .      .     .    .      .     small
20   always gpu     3     adafactor   .     .    .       3     .      .           .          2     3     matmuls   auto    .    yes    .     cpu  cpu
21   .      .       .     clipped     plain .    .       6     .      .           .          3     3     .         .       yes  yes    .     cpu  .      cpu   cpu  .      .     small
22   .      gpu     1     clipped     plain .    .       8     .      .           .          3     .     full      auto    yes  yes
23   always .       2     clipped     .     .    .       2     .      .           .          2     3     full      .       yes
24   always gpu     3     clipped     .     .    .       4     .      .           .          3     2     .         auto    yes  yes
25   always gpu     .     partition   plain .    .       7     .      .           .          .     2     matmuls   on      .    yes    .     cpu  .      .     .    host   half  small
26   .      .       1     partition   .     .    .       .     .      .           .          .     2     matmuls   .       .    .      .     cpu  .      .     .    .      half  small
27   .      gpu     2     partition   .     .    .       3     .      .           .          2     .     matmuls   auto    yes
28   .      .       3     multi_steps plain 2    .       .     .      .           .          2     2     full      .       yes  .      yes   cpu  nvme   cpu   .    host   half
29   .      gpu     .     multi_steps .     .    .       8     .      .           .          3     3     .         .       yes
30   .      .       .     multi_steps .     .    .       2     .      .           .          .     3     matmuls   on
31   .      gpu     2     multi_steps .     .    .       4     .      .           .          2     2     .         auto    .    yes
32   .      .       3     multi_steps .     .    .       6     .      .           .          2     3     .         on      yes  yes    .     nvme nvme
33   always .       .     noisy       plain .    .       .     .      .           .          2     .     .         on      .    yes
34   always gpu     1     noisy       .     .    .       3     .      .           .          .     3     full      .       .    yes    .     cpu  .      cpu   .    host
35   always .       3     noisy       .     .    .       5     .      .           .          3     2     matmuls   on      .    .      .     nvme .      .     .    .      .     small  yes
36   .      gpu     3     partition   .     .    .       7     .      .           .          .     2     .         auto    .    .      yes   cpu  nvme   .     cpu  .      .     .      yes
37   .      .       .     polyak      .     .    .       2     .      .           .          2     .     matmuls   .       .    yes    .     .    .      cpu   .    .      .     small
38   .      gpu     1     polyak      .     .    .       2     .      .           .          .     2     matmuls   .       .    yes
39   .      .       2     polyak      plain .    .       6     .      .           .          2     2     full      .       .    yes
40   .      gpu     3     polyak      .     .    .       8     .      .           .          3     2     .         auto    .    yes    .     cpu  cpu    cpu   cpu  .      .     small
41   always gpu     .     muon        .     .    .       3     .      .           .          .     2     full      auto    yes
42   .      .       1     muon        .     .    .       5     .      .           .          3     2     matmuls   .       yes  yes
43   always gpu     2     muon        .     .    .       7     .      .           .          2     2     matmuls   auto    .    .      .     nvme .      .     cpu  .      .     small
44   always .       3     muon        plain 4    .       .     .      gpipe       parameters 2     3     .         .       yes  yes    .     .    cpu    cpu   .    .      .     small
45   always .       .     .           .     2    .       4     .      .           parameters .     7     full      .       .    yes
46   .      .       1     momentum    .     4    .       2     .      .           .          2     .     matmuls   on
47   .      gpu     .     adamw       .     2    .       3     .      zero_bubble .          .     4     matmuls   on      .    .      .     cpu  .      cpu   .    .      half
48   .      .       3     lamb        .     3    .       .     .      zero_bubble .          .     7     .         .       .    .      .     cpu  nvme   .     .    .      half  small
49   .      .       .     adafactor   .     2    2       2     .      zbv         .          .     7     .         .       yes  yes    .     cpu  .      cpu   cpu  .      .     small
50   .      .       1     clipped     .     2    .       2     2      zero_bubble uniform    .     4     full      on      .    yes    .     cpu  .      .     .    .      .     small
51   .      .       2     partition   .     .    2       2     2      .           .          2     7     .         .       .    yes    .     cpu  .      .     cpu
52   .      .       3     multi_steps plain 2    .       2     2      interleaved uniform    .     5     full      .       .    yes    .     nvme cpu    .     .    .      half
53   .      .       .     noisy       .     4    .       2     .      zero_bubble .          .     7     .         .       yes  .      .     .    .      cpu   cpu
54   .      .       3     multi_steps .     2    .       3     .      zbv         parameters 2     5     .         on      .    yes
55   .      .       2     partition   .     3    .       2     .      zero_bubble parameters 2     6     full      .       .    yes    .     nvme .      cpu   cpu  .      half  .      yes
56   .      .       3     muon        .     2    2       .     2      zero_bubble parameters .     5     full      on      .    yes    yes   nvme
57   .      .       .     momentum    .     2    .       2     2      gpipe       parameters .     4     .         on      .    .      .     cpu  .      .     cpu
58   .      .       1     adamw       .     .    2       2     2      .           .          .     6     matmuls   .       yes  yes    .     cpu  .      cpu   cpu  host
59   .      .       2     lamb        .     2    .       4     .      interleaved .          2     3     matmuls   on      yes  .      .     cpu
60   .      .       3     muon        plain 2    2       .     2      .           .          2     2     full      .       yes  yes    yes   cpu  nvme   cpu   cpu  host   .     .      yes
61   .      gpu     .     clipped     .     2    .       3     .      .           parameters 2     6     matmuls   auto    .    yes    .     cpu  .      .     cpu  host
62   .      gpu     1     muon        .     3    .       2     .      .           uniform    2     3     .         on      .    yes    .     cpu  .      cpu   cpu  .      half  small
63   .      .       1     multi_steps .     2    2       .     .      gpipe       .          2     6     full      on      yes  yes    .     nvme .      .     cpu  .      .     .      yes
64   .      gpu     3     noisy       .     2    .       2     2      gpipe       uniform    .     5     .         on      .    yes    .     .    nvme   cpu
65   always gpu     .     polyak      .     .    2       2     2      .           .          .     .     full      auto    .    yes    .     nvme .      cpu   .    .      half  small
66   .      gpu     1     muon        .     2    .       4     .      zbv         .          2     .     full      auto    yes  yes    .     .    .      cpu   .    .      .     small
67   .      gpu     2     .           .     4    .       2     .      interleaved .          2     6     full      auto    .    yes
68   always gpu     3     momentum    .     2    .       3     .      zbv         parameters .     .     matmuls   auto    .    yes    yes   .    nvme
69   .      gpu     .     adamw       .     3    .       .     2      interleaved uniform    .     6     .         .       .    .      .     nvme .      cpu   cpu  .      .     .      yes
70   .      gpu     1     lamb        .     2    2       2     .      zero_bubble parameters .     5     full      auto    .    .      .     nvme .      cpu   cpu  .      half  small
71   .      gpu     2     adafactor   .     2    .       2     2      zero_bubble uniform    .     6
72   .      gpu     3     clipped     .     .    2       2     2      .           .          2     2     full      on      yes  .      .     .    cpu
73   .      gpu     .     partition   .     2    .       4     .      gpipe       .          .     .     full      on      yes  yes
74   always gpu     1     multi_steps .     4    2       .     .      gpipe       uniform    2     7     matmuls   auto    yes  .      .     cpu  .      cpu   cpu  .      half
75   .      gpu     2     noisy       .     2    .       3     .      gpipe       uniform    2     6     full      .       yes  yes    .     .    .      cpu   .    .      .     small
76   .      gpu     3     polyak      .     3    .       2     .      .           .          .     2     .         .       .    yes    .     nvme cpu    .     cpu  .      .     small  yes
77   .      .       3     noisy       .     4    .       2     .      gpipe       uniform    .     7     .         .       yes  .      yes   .    .      cpu   cpu
78   .      .       2     multi_steps .     2    2       2     .      gpipe       .          .     7     .         .       yes  yes    .     cpu  .      cpu   .    host   .     small
79   .      gpu     3     muon        plain 2    .       3     .      zero_bubble uniform    2     .     matmuls   auto    .    yes    .     cpu  .      .     cpu  host   half
80   .      gpu     3     multi_steps .     2    .       4     .      zero_bubble parameters .     5     full      .       .    yes    yes   .    cpu
81   .      gpu     3     lamb        .     .    .       2     .      .           .          2     .     .         .       yes  yes    yes   cpu  .      .     .    .      .     small
82   .      .       .     .           .     .    .       .     .      .           .          .     2     full      on      yes  .      .     .    .      .     .    .      .     .      .      4
83   .      gpu     1     momentum    plain 2    2       .     .      .           .          2     .     .         .       .    yes    .     .    .      cpu   cpu  .      .     .      .      2
84   .      .       2     lamb        .     3    .       .     .      zbv         parameters .     3     matmuls   on      yes  .      .     cpu  .      .     .    .      .     small  .      2
85   .      .       3     multi_steps .     .    .       2     2      .           .          .     3     full      on      yes  .      .     nvme .      .     .    .      half  .      .      2
86   .      .       .     muon        .     .    .       3     .      .           .          .     3     full      on      yes  .      .     .    .      .     .    .      .     .      .      2
87   .      gpu     3     .           .     4    .       .     .      zero_bubble uniform    3     2     matmuls   auto    .    yes    yes   .    cpu    .     .    .      .     .      .      2
88   .      gpu     3     .           .     2    .       .     2      gpipe       .          3     2     matmuls   on      .    yes    .     .    nvme   .     .    .      .     .      yes    2
89   .      gpu     1     momentum    .     .    .       4     .      .           .          2     2     matmuls   .       .    .      .     cpu  .      .     .    host   half  small  .      2
90   .      .       .     .           .     .    .       .     .      .           .          .     2     full      on      yes  .      .     .    .      .     .    .      .     .      .      .      4
91   .      gpu     1     momentum    plain 2    2       .     .      .           .          2     .     .         .       .    yes    .     .    .      cpu   cpu  .      .     .      .      .      2
92   .      .       2     lamb        .     3    .       .     .      interleaved parameters .     3     matmuls   on      yes  .      .     cpu  .      .     .    .      .     small  .      .      2
93   .      .       3     multi_steps .     .    .       2     2      .           .          .     3     full      on      yes  .      .     nvme .      .     .    .      half  .      .      .      2
94   .      .       .     muon        .     .    .       3     .      .           .          .     3     full      on      yes  .      .     .    .      .     .    .      .     .      .      .      2
95   .      .       3     .           .     .    .       .     .      .           .          .     3     full      on      yes  .      .     .    .      .     .    .      .     .      .      2      3
96   .      gpu     3     .           .     4    .       .     .      zero_bubble uniform    3     2     matmuls   auto    .    yes    yes   .    cpu    .     .    .      .     .      .      .      2
97   .      gpu     3     .           .     4    .       .     .      gpipe       .          3     2     matmuls   on      .    yes    .     .    nvme   .     .    .      .     .      yes    .      2
98   .      gpu     1     momentum    .     .    .       4     .      .           .          2     2     matmuls   .       .    .      .     cpu  .      .     .    host   half  small  .      .      2
99   .      .       .     .           .     4    .       .     .      interleaved .          3     2     matmuls   on      .    yes
100  .      gpu     1     .           .     4    .       .     .      interleaved .          3     2     matmuls   on      .    yes
101  .      gpu     3     .           .     4    .       .     .      interleaved .          3     2     matmuls   on      .    yes
102  .      gpu     .     .           .     4    .       .     .      zbv         .          3     2     matmuls   on      .    yes
103  .      .       1     .           .     4    .       .     .      zbv         .          3     2     matmuls   on      .    yes
104  .      gpu     2     .           .     4    .       .     .      zbv         .          3     2     matmuls   on      .    yes
105  .      .       .     .           .     .    .       .     .      .           .          .     2     full      on      yes  .      .     .    .      .     .    .      .     .      .      .      .       nf4
106  .      gpu     1     momentum    plain 2    2       2     .      .           .          2     .     .         .       .    yes    .     .    .      cpu   cpu  .      .     .      .      .      .       int8
107  .      .       2     lamb        .     3    .       .     2      interleaved parameters .     3     matmuls   on      yes  .      .     cpu  .      .     .    .      .     small  .      .      .       nf4
108  .      .       3     multi_steps .     .    .       3     .      .           .          .     3     full      on      yes  .      .     nvme .      .     .    .      half  .      .      2      .       int8
109  .      .       .     muon        .     .    .       .     .      .           .          .     3     full      on      yes  .      .     .    .      .     .    .      .     .      .      .      2       nf4
110  .      gpu     3     .           .     4    .       .     .      zero_bubble uniform    3     2     matmuls   auto    .    yes    yes   .    cpu    .     .    .      .     .      .      .      .       nf4
111  .      gpu     3     .           .     4    .       .     .      gpipe       .          3     2     matmuls   on      .    yes    .     .    nvme   .     .    .      .     .      yes    .      .       int8
112  always gpu     1     momentum    .     .    .       4     .      .           .          2     2     matmuls   .       .    .      .     cpu  .      .     .    host   half  small  .      .      .       nf4
116  .      .       3     momentum    plain .    .       2     .      .           .          2     2     full      .       .    yes    .     .    .      .     .    .      .     .      .      .      .       .    .          .      .       tiled
118  .      gpu     3     lamb        plain .    2       3     .      .           .          .     .     .         on      yes  .      yes   cpu  cpu    cpu   cpu  .      .     .      .      .      .       nf4  .          .      bf16    tiled
119  .      .       2     lamb        .     3    .       .     2      .           .          .     2     matmuls   on      yes  .      .     cpu  .      .     .    .      .     small  .      .      .       nf4  yes        fp8    bf16
120  .      .       3     multi_steps .     2    .       3     .      interleaved parameters .     2     full      on      yes  .      .     nvme .      .     .    .      half  .      .      .      .       nf4  yes        fp8    bf16
121  .      .       .     muon        plain .    .       2     .      .           .          3     2     full      .       .    yes    .     .    .      .     .    .      .     .      .      2      2       .    .          fp8    bf16
123  .      .       .     muon        .     .    .       .     .      .           .          .     2     full      on      yes  .      .     .    .      .     .    .      .     .      .      2      2       nf4  yes
124  .      .       3     .           plain .    2       2     .      .           .          .     2     matmuls   on      yes  yes    yes   .    cpu    cpu   cpu  .      .     .      .      .      .       nf4  yes
125  .      .       3     .           plain .    .       2     .      .           .          3     2     matmuls   .       .    yes    .     .    nvme   .     .    .      .     small  .      .      .       .    .          .      .       tiled
126  .      .       3     lamb        plain .    .       2     .      .           .          3     2     full      .       .    yes    .     cpu  nvme   .     .    .      .     .      .      .      .       .    .          .      bf16
127  .      .       3     multi_steps plain .    .       2     .      .           .          3     2     full      .       .    yes    .     nvme .      .     .    .      .     .      yes    .      .       .    .          .      .       tiled
128  .      .       3     muon        plain .    .       2     .      .           .          3     2     full      .       .    yes    .     nvme
129  .      .       3     muon        plain .    .       2     .      .           .          3     2     full      .       .    yes    .     .    .      .     .    .      .     .      .      .      .       .    .          .      .       tiled
130  .      gpu     1     momentum    plain 2    2       2     .      zero_bubble uniform    2     .     .         auto    .    yes    .     .    .      cpu   cpu  .      .     .      .      .      .       int8 yes        fp8    bf16
131  .      gpu     1     momentum    plain 2    2       2     .      gpipe       .          2     .     .         .       .    yes    .     .    .      cpu   cpu  .      .     .      .      .      .       int8 yes        fp8    bf16
132  always gpu     3     multi_steps plain .    .       5     .      .           .          3     .     .         auto    .    .      .     .    nvme   .     .    .      .     small  yes    .      .       .    .          .      bf16    tiled
133  .      .       .     .           .     .    .       .     .      .           .          .     2     full      on      yes  .      .     .    .      .     .    .      .     .      .      .      .       nf4  .          fp8
134  .      .       3     multi_steps .     .    .       3     .      .           .          .     3     full      on      yes  .      yes   nvme nvme   .     .    .      half  .      yes    2      .       int8 yes        fp8
135  .      .       2     lamb        .     3    .       .     2      interleaved parameters .     3     matmuls   on      yes  .      .     cpu  .      .     .    host   .     small  .      .      .       nf4  yes        fp8    bf16
136  .      gpu     3     .           .     4    .       .     .      .           .          3     2     matmuls   on      .    yes    .     .    cpu    .     .    .      .     .      .      .      .       .    .          fp8
137  .      gpu     3     lamb        plain .    2       3     .      .           .          .     .     .         on      yes  .      yes   cpu  cpu    cpu   cpu  host   half  .      .      .      .       nf4  .          .      bf16
138  .      gpu     3     lamb        plain .    2       3     .      .           .          .     .     .         on      yes  .      yes   cpu  cpu    cpu   cpu  host   half  .      .      .      .       nf4  yes        .      bf16    tiled
139  .      .       .     .           .     2    .       .     .      gpipe       parameters .     2     full      .       yes  yes    .     .    .      .     .    .      .     .      .      2      .       nf4  yes        .      .       .     bf16
140  .      gpu     3     multi_steps .     2    .       2     .      .           .          .     2     .         on      .    .      yes   cpu  nvme   .     .    .      .     small  yes    .      2       .    .          .      .       .     bf16
141  .      gpu     3     lamb        plain .    2       3     .      .           .          2     2     matmuls   auto    .    .      .     cpu  cpu    .     cpu  host   half  .      .      .      .       .    .          .      bf16    tiled bf16
142  .      gpu     1     muon        .     2    .       2     2      interleaved uniform    .     2     .         on      .    .      .     .    .      .     .    .      .     .      .      .      .       .    .          .      .       .     bf16
143  .      .       2     momentum    .     3    .       2     .      zero_bubble .          2     3     .         .       .    .      .     nvme .      cpu   .    .      .     small  .      .      .       int8 .          fp8    .       .     bf16
144  always gpu     3     adamw       plain .    .       4     .      .           .          .     .     .         .       .    .      .     .    .      .     .    .      .     .      .      .      .       .    .          .      int8    .     bf16
145  .      gpu     1     momentum    .     .    .       2     .      .           .          2     2     matmuls   .       .    .      .     cpu  .      .     .    host   half  small  .      .      .       nf4  yes        .      .       .     .      yes
146  .      gpu     .     .           plain .    2       .     .      .           .          .     .     .         on      yes  yes    .     .    .      .     .    .      .     .      .      .      .       int8 .          fp8    .       .     bf16   yes
147  .      gpu     1     lamb        .     .    .       3     .      .           .          2     2     matmuls   auto    .    .      .     cpu  .      .     .    .      .     .      .      .      .       .    .          .      bf16    .     .      yes
148  .      gpu     1     multi_steps .     .    .       4     .      .           .          2     2     matmuls   .       .    .      .     nvme .      .     .    .      .     .      yes    .      .       .    .          .      .       .     .      yes
149  .      gpu     1     muon        .     .    .       2     .      .           .          2     2     matmuls   .       .    .      .     nvme .      .     .    .      .     .      .      .      .       .    .          .      .       .     .      yes
150  .      gpu     1     muon        .     .    2       .     .      .           .          2     .     .         auto    .    .      .     nvme .      .     .    .      .     .      .      .      .       nf4  yes        fp8    bf16    .     bf16
151  .      gpu     1     multi_steps .     .    .       4     .      .           .          2     2     matmuls   .       .    .      .     nvme .      .     .    .      .     small  yes
152  .      gpu     .     lamb        plain .    .       3     .      .           .          .     .     .         on      yes  yes    .     cpu
153  .      gpu     1     adamw       .     .    2       2     .      .           .          .     3     .         on      yes  .      .     .    .      .     .    .      .     .      .      .      .       .    .          .      .       .     .      yes
"""  # noqa: E501
TABLE = Table(CASES, COLUMNS, can_run, tries_together)
TENSOR_RULE = {
    "tied": P("tensor"),
    "stack/w": P(None, "tensor"),
    "stack/base": P("tensor"),
    "shared": P("tensor"),
    "stack/experts/w": P(None, None, "tensor"),
}.get

pytestmark = pytest.mark.filterwarnings("ignore:The optimizer treats", "ignore:offload.")


@pytest.fixture(autouse=True)
def _short_loops_overlap_too(monkeypatch):
    monkeypatch.setattr("jzero.step.executor.FEWEST_OVERLAPPED", 2)


def assert_has_every_pair(table):
    if missing := table.missing(table.combinations(IN_FULL)):
        rows = map(table.line, table.proposals(missing))
        lines = ["No row has:", *map(describe, missing), "Append these rows:", *rows]
        pytest.fail("\n".join(lines), pytrace=False)


def test_the_table_has_every_pair():
    assert len({row["case"] for row in TABLE.rows}) == len(TABLE.rows)
    assert {row["optimizer"] for row in TABLE.rows} == OPTIMIZERS.keys()
    assert_has_every_pair(TABLE)


def test_a_new_column_gets_rows_proposed_and_changes_no_other():
    columns = COLUMNS | {"novelty": Column("no yes", is_pipeline)}
    text = CASES.replace("\n1 ", " novelty\n1 ", 1)
    with pytest.raises(pytest.fail.Exception, match="stage=3 with novelty=yes") as caught:
        assert_has_every_pair(Table(text, columns, can_run, tries_together))
    assert "pipe=1 with" not in str(caught.value)
    text += str(caught.value).partition("Append these rows:\n")[2]
    longer = Table(text, columns, can_run, tries_together)
    assert_has_every_pair(longer)
    assert longer.rows[: len(TABLE.rows)] == [row | {"novelty": "no"} for row in TABLE.rows]


def offload_of(row, folder):
    offload = {
        "optimizer": row["opt"],
        "params": row["params"],
        "gradients": row["grads"],
        "activations": row["acts"],
        "update": row["update"],
        "ratio": {"all": 1, "half": 0.5}[row["ratio"]],
    }
    if row["slices"] == "small":  # 32 numbers, which cuts even these tensors up
        offload["slice_mib"] = 32 * 4 / 2**20
    if "nvme" in offload.values():
        offload |= {"nvme_path": folder, "buffer_mib": int(row["buffer"] == "yes")}
    return offload


def random_frozen(draw, params):
    """One of the leaves that the layers or both ends read, and perhaps others."""
    chosen = draw.choice([params["tied"], params["shared"], *jax.tree.leaves(params["stack"])])
    return jax.tree.map(lambda leaf: draw.random() < 0.1 or leaf is chosen, params)


def as_case(row):
    name = "{case}-{backend}-zero{stage}-{optimizer}".format(**row)
    return pytest.param(row, id=name, marks=[pytest.mark.thorough] * (row["run"] == "thorough"))


def beside_one_device(model, params, optimizer, batches, as_written, calibration, **layout):
    """The engine, its state, and both its and one device's weights and figures."""
    kept = {k: layout[k] for k in ("micro", "frozen", "precision", "clip_norm", "state_dtype")}
    engine = make_engine(as_written, optimizer, **layout)
    alone = make_engine(model, optimizer, stage=0, devices=1, **kept)
    state, history = train(engine, params, batches, calibration)
    reached, figures = train(alone, params, batches, calibration)
    return engine, state, (engine.params(state), history), (alone.params(reached), figures)


def assert_as_on_one_device(model, params, *args, **layout):
    """For the lossy settings, which test_fp8.py and test_narrow_state.py compare with plain loops.

    A sum in another order can tip a rounding, so a few weights may differ by more than rounding.
    """
    engine, state, *runs = beside_one_device(model, params, *args, **layout)
    (found, history), (expected, figures) = runs
    is_close = np.isclose(ravel_pytree(found)[0], ravel_pytree(expected)[0], rtol=1e-4, atol=5e-6)
    assert is_close.mean() > 0.99 and off_by(found, expected, params) < 2e-3
    np.testing.assert_allclose(history, figures, rtol=2e-3)
    return engine, state


def assert_rounds_as_on_one_device(model, params, *args, **layout):
    """For bf16 masters, where a layout rounds other partial sums of a gradient to bf16.

    That tips some weights over to the next value. Other random bits would change half or more.
    """
    engine, state, *runs = beside_one_device(model, params, *args, **layout)
    (found, history), (expected, figures) = runs
    start = engine.params(engine.init(params, calibration=layout["calibration"]))
    ours, theirs, first = (ravel_pytree(x)[0] for x in (found, expected, start))
    assert (ours == theirs)[theirs != first].mean() > 0.9 and off_by(found, expected, start) < 0.02
    np.testing.assert_allclose(history, figures, rtol=2**-7)  # a step of bf16
    return engine, state


def check_for(row):
    # These sum a weight's gradient over other tokens, or in other parts, than one device does.
    regroups = row["expert"] * row["context"] > 1 or row["table"] == "tiled"
    if row["master"] == "bf16":
        return assert_rounds_as_on_one_device if regroups else assert_as_on_one_device
    is_lossy = (row["matmul"], row["moments"]) != ("wide", "fp32")
    return assert_as_on_one_device if is_lossy else assert_law


@pytest.mark.filterwarnings("ignore:recompute=full")
@pytest.mark.parametrize("row", list(map(as_case, TABLE.rows)))
def test_law(row, tmp_path, request, monkeypatch):
    if row["backend"] == "gpu":
        request.getfixturevalue("as_on_a_gpu")
    draw = random.Random(row["case"])
    chunks = row["pipe"] * (2 if row["schedule"] in TWO_CHUNKS else 1)
    # It takes two layers in one chunk to overlap anything.
    layers = chunks + (row["overlap"] != "off")
    chain, params = random_model(draw, layers, row["expert"] > 1, row["context"] > 1)
    if row["table"] == "tiled":
        monkeypatch.setattr("jzero.step.tiling._SMALLEST", 9001)
        chain, params = with_a_table(chain, params)
    if row["unroll"] == "yes":  # or so small a plain function is not cut into layers
        monkeypatch.setattr("jzero.step.cuts.SMALLEST_SEGMENT", 1)
    frozen = random_frozen(draw, params) if row["frozen"] == "yes" else None
    if kind := None if row["base"] == "wide" else row["base"]:
        frozen = frozen or jax.tree.map(lambda _: False, params)
        frozen["stack"]["base"] = True
        chain, params = with_a_base(chain, params, kind)
    chain = in_fp32(chain) if row["master"] == "bf16" else chain
    group = row["shard"] * row["expert"]
    # Every other row leaves it to the engine to find the masked mean.
    given = with_a_division(chain) if row["case"] % 2 else chain
    batches = regression_batches(rows=row["replica"] * group * row["micro"] * row["accum"])
    precision = {"frozen": kind, "matmul": "fp8" if row["matmul"] == "fp8" else None}
    engine, _ = check_for(row)(
        chain if row["model"] == "chain" else lambda *args: chain(*args),
        params,
        OPTIMIZERS[row["optimizer"]],
        batches,
        calibration=batches[0] if row["calibrated"] == "yes" else None,
        as_written=given if row["model"] == "chain" else lambda *args: given(*args),
        devices=devices_of(row),
        stage=row["stage"],
        micro=row["micro"],
        frozen=frozen,
        precision=precision | {"dtype": row["master"], "master": row["master"]},
        state_dtype=row["moments"],
        clip_norm=0.2 if row["clip"] == "yes" else 0.0,
        recompute=row["recompute"],
        overlap={"off": False, "on": True, "auto": None}[row["overlap"]],
        unroll=32 * (row["unroll"] == "yes"),
        zero={"keep_whole_below": 20 if row["whole"] == "yes" else 0},
        pipeline={"stages": row["pipe"], "schedule": row["schedule"], "split": row["split"]},
        mesh={
            "shard": group * row["context"] if row["replica"] > 1 else None,
            "tensor": row["tensor"],
            "expert": row["expert"],
            "context": row["context"],
        },
        tensor_rule=TENSOR_RULE if devices_of(row) > row["shard"] else None,
        offload=offload_of(row, tmp_path),
    )
    assert engine.layout.tiled == ("table",) * (row["table"] == "tiled")
    if row["unroll"] == "yes":
        assert all(step.unrolled for step in engine._program._bound.values())


@pytest.mark.parametrize(("stage", "overlap"), [(1, False), (3, True)])
def test_law_where_offloaded_gradients_are_written_and_not_summed(stage, overlap):
    """With one micro-batch. A tied or shared weight still has several terms."""
    chain, params = random_model(random.Random(0), least_layers=2)
    settings = {"stage": stage, "offload": {"gradients": "cpu"}, "overlap": overlap}
    assert_law(chain, params, OPTIMIZERS["sgd"], regression_batches(4), 2, 2, **settings)
