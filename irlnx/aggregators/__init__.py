"""Aggregators: ways to score a sequence of rewards other than by adding it up (Tang et al. 2025).

One goes where a discount goes, as in `Agent(aggregators.Mean())`, and they combine by arithmetic.
"""

from irlnx.aggregators.base import Aggregator
from irlnx.aggregators.extremes import LogSumExp, Max, Min, Range, TopK
from irlnx.aggregators.sums import Discounted, Last, Mean, Sharpe, Sum, Variance
from irlnx.parameters import parameter

__all__ = [
    "Aggregator",
    "Discounted",
    "Last",
    "LogSumExp",
    "Max",
    "Mean",
    "Min",
    "Range",
    "Sharpe",
    "Sum",
    "TopK",
    "Variance",
    "parameter",
]
