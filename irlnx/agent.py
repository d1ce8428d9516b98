"""Who decides: a discount, a stance towards later selves, and how noisily choices are made."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from irlnx.aggregators import Aggregator
from irlnx.criterion import Criterion
from irlnx.discounts import Discount
from irlnx.errors import InputError, check_choice
from irlnx.parameters import Parameter, Parametric, Range, parameter
from irlnx.pytree import static
from irlnx.risk import Risk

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
        belief: Makes it partially naive (O'Donoghue and Rabin 2001). It evaluates with its own
            discount, but expects later selves to be sophisticated under this one. A mapping, such
            as `{"present_bias": 0.9}`, stands for its own discount with those values. In `params`
            their names start with `belief_`.
        lapse: The chance that it picks among the available actions at random instead. It does not
            foresee its later lapses, so Q is unchanged. If given, it is among `params`.
        risk: One of `irlnx.risk`, to take the place of the expectation over the next state.
        rating: How it scores a segment in `Preferences`: by default by its `"return"`, which is
            the score of its rewards. With `"regret"` it plans, and judges by how far each action
            falls short of the state's value (Knox et al. 2024).

    >>> from irlnx import discounts
    >>> Agent(discounts.Hyperbolic(k=0.5), stance="naive").params
    {'k': 0.5, 'beta': 1.0}
    """

    discount: Discount | Aggregator
    stance: str = static(default="sophisticated")
    beta: Parameter = parameter(0, open_low=True, default=1.0)
    backup: str = static(default="max")
    rescale: bool = static(default=True)
    expectation: str = static(default="statistic")
    belief: Any = None
    lapse: Any = parameter(0, 1, default=None)
    risk: Any = None
    rating: str | None = static(default=None)

    def __post_init__(self) -> None:
        """Raise InputError if an option or parameter is invalid, or does not suit the others.

        For example, an aggregator other than `Sum` cannot have the soft backup.
        """
        if not isinstance(self.discount, Criterion):
            raise InputError(
                "An Agent takes a discount or an aggregator first, such as "
                f"irlnx.discounts.Exponential(0.9), not {self.discount!r}."
            )
        check_choice("stance", self.stance, STANCES)
        check_choice("backup", self.backup, BACKUPS)
        check_choice("expectation", self.expectation, ("statistic", "exact"))
        check_choice("rating", self.rating or "return", ("return", "regret"))
        if not self.discount._weighs_delays:
            if self.backup == "soft" and self.discount._as_discount() is None:
                raise InputError(
                    f"backup='soft' adds entropy to a sum, and {self.discount!r} is not one. Use "
                    "'boltzmann' or 'max'."
                )
            if self.expectation == "statistic" and self.stance != "sophisticated":
                raise InputError(
                    "Under expectation='statistic' each self ranks only the rewards to come, so "
                    f"the agent is sophisticated. For a {self.stance} one, use expectation='exact'."
                )
        if self.belief is not None:
            self._check_belief()
        if self.risk is not None:
            self._check_risk()
        super().__post_init__()

    def _check_risk(self) -> None:
        """Raise InputError unless `risk` is a `Risk` and the agent has a discount."""
        if not isinstance(self.risk, Risk):
            raise InputError(
                f"risk= takes one of irlnx.risk, such as CVaR(0.5), not {self.risk!r}."
            )
        if not self.discount._weighs_delays:
            raise InputError(
                "risk= is for an agent with a discount. In place of Sum(gamma), use "
                "discounts.Exponential(gamma)."
            )

    @property
    def _tells_outcomes_apart(self) -> bool:
        """Whether the agent needs each transition's own reward, and not only their expectation."""
        return not self.discount._weighs_delays or self.risk is not None

    def _check_belief(self) -> None:
        """Raise InputError unless `belief`, the discount ascribed to later selves, is valid here.

        Only a sophisticated agent with a discount may have one. It is a `Discount`, or a mapping
        from some of the own discount's parameters to values, which is stored as a checked dict.
        """
        if self.stance != "sophisticated" or not self.discount._weighs_delays:
            raise InputError(
                "belief= is for an agent with a discount that predicts its later selves. Leave "
                "stance at 'sophisticated', and use a discount rather than an aggregator."
            )
        if isinstance(self.belief, Mapping) and self.belief:
            for name in self.belief:
                check_choice("parameter in belief=", name, self.discount.params)
            checked = self.discount._with_params(self.belief)._check().params
            vars(self)["belief"] = {name: checked[name] for name in self.belief}
        elif not isinstance(self.belief, Discount):
            raise InputError(
                f"belief must be a discount, or its parameters by name, not {self.belief!r}."
            )

    @property
    def _believed(self) -> Any:
        """The discount that the agent ascribes to later selves, or None if it has no belief."""
        if isinstance(self.belief, dict):
            return self.discount._with_params(self.belief)
        return self.belief

    def _belief_names(self) -> list[str]:
        """List the parameters of `belief`, the discount that the agent ascribes to later selves.

        The names lack the prefix `belief_`. If `belief` is a mapping, only those that it sets are
        listed, and with no belief the list is empty.
        """
        if isinstance(self.belief, dict):
            return [name for name in self.discount.params if name in self.belief]
        return [] if self.belief is None else list(self.belief.params)

    def _parts(self) -> dict[str, Parametric]:
        """Return the nested objects with parameters, by field: the discount, and any `risk`.

        The belief about later selves is left out, since its parameters get names of their own.
        """
        return {"discount": self.discount} | ({} if self.risk is None else {"risk": self.risk})

    def _own_ranges(self) -> dict[str, Range]:
        """Return the ranges of the agent's own parameters: `beta`, and `lapse` if it has one."""
        own = ["beta"] if self.lapse is None else ["beta", "lapse"]
        return {name: limits for name, limits in super()._own_ranges().items() if name in own}

    def _entries(self) -> list[tuple[str, Any, Range]]:
        """List (name, value, range) for every parameter of the agent.

        Those of the discount and of any risk come first, and then `beta` and any `lapse`. Those of
        the discount ascribed to later selves come last, with the prefix `belief_`.
        """
        named = {} if self.belief is None else self._believed._named()
        believed = [(f"belief_{n}", named[n][0], named[n][1]) for n in self._belief_names()]
        return super()._entries() + believed

    def _filled(self, values: Iterator[Any]) -> Self:
        agent = super()._filled(values)
        belief = {name: next(values) for name in self._belief_names()}
        if isinstance(self.belief, Discount):
            return agent._with(belief=self.belief._with_params(belief))
        return agent._with(belief=belief or None)

    def _check(self) -> Self:
        """Return a copy rebuilt through the constructors, which raise InputError for a bad value.

        The discount, and any attitude to risk or belief about later selves, are rebuilt too.
        """
        belief = self.belief._check() if isinstance(self.belief, Discount) else self.belief
        parts = {name: part._check() for name, part in self._parts().items()}
        return self.replace(**parts, belief=belief)
