"""The benchmarks behind `dsecctl bench`.

A case is one benchmark. It measures several contenders, which are ways to do the same work, in
interleaved rounds. One contender is the case's peer: the baseline by which the others' times are
divided. It is usually another program, such as crun.

`catalog` lists the cases, `cases` implements them, `runner` runs them, and `results` stores,
compares and plots what they measure.
"""
