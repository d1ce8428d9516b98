"""Who decides: a discount, a stance towards later selves, and how noisily choices are made."""

from typing import Any

from irlnx.aggregators import Aggregator, Sum
from irlnx.discounts import Discount
from irlnx.errors import InputError, check_choice
from irlnx.parameters import Parametric, parameter
from irlnx.pytree import static

STANCES = ("resolute", "naive", "sophisticated")
BACKUPS = ("max", "boltzmann", "soft")


class Agent(Parametric):
    """An agent whose policy is softmax(beta * Q).

    Args:
        discount: The weight of later rewards; see `irlnx.discounts`. Or one of `irlnx.aggregators`.
        stance: A `"resolute"` agent keeps its first self's preferences. A `"naive"` one plans as
            if it would, and plans again at every step. A `"sophisticated"` one predicts its later
            selves (Skalse and Abate 2025).
        beta: The inverse temperature of its choices.
        backup: What it expects of later selves: the best action (`"max"`), softmax(beta * Q)
            (`"boltzmann"`), or that with an entropy bonus (`"soft"`).
        rescale: If false, a resolute agent's Q is the present value d(t) * Q_t, so that its choices
            grow noisier with time. It makes no difference to the other stances.
        expectation: For an aggregator: `"statistic"` ranks actions by the score of the expected
            statistic, and `"exact"` by the expected score.

    >>> from irlnx import discounts
    >>> Agent(discounts.Hyperbolic(k=0.5), stance="naive").params
    {'k': 0.5, 'beta': 1.0}
    """

    discount: Discount | Aggregator
    stance: str = static(default="sophisticated")
    beta: Any = parameter(0, open_low=True, default=1.0)
    backup: str = static(default="max")
    rescale: bool = static(default=True)
    expectation: str = static(default="statistic")

    def __post_init__(self) -> None:
        if not isinstance(self.discount, Discount | Aggregator):
            raise InputError(
                "An Agent takes a discount or an aggregator first, such as "
                f"irlnx.discounts.Exponential(0.9), not {self.discount!r}."
            )
        check_choice("stance", self.stance, STANCES)
        check_choice("backup", self.backup, BACKUPS)
        check_choice("expectation", self.expectation, ("statistic", "exact"))
        if isinstance(self.discount, Aggregator):
            if self.backup == "soft" and type(self.discount) is not Sum:
                raise InputError(
                    f"backup='soft' adds entropy to a sum, and {self.discount!r} is not one. Use "
                    "'boltzmann' or 'max'."
                )
            if self.expectation == "statistic" and self.stance != "sophisticated":
                raise InputError(
                    "Under expectation='statistic' each self ranks only the rewards to come, so "
                    f"the agent is sophisticated. For a {self.stance} one, use expectation='exact'."
                )
        super().__post_init__()
