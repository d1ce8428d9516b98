"""What a population's fit found, and what can be asked of it."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from irlnx.agent import Agent
from irlnx.data import Demonstrations
from irlnx.errors import InputError, check_choice
from irlnx.estimation.fitted import critical
from irlnx.estimation.population import inference
from irlnx.estimation.population import search as estimation
from irlnx.likelihood.population.links import Link
from irlnx.likelihood.population.reported import Derived, by_subject, reported
from irlnx.likelihood.population.specification import SHARE, Population
from irlnx.progress import Progress
from irlnx.results import display
from irlnx.results.notes import on_coding, on_statuses
from irlnx.worlds import MDP

_FAR = 15.0
"""An intercept this far from the average subject, on the unbounded scale, describes nobody."""

_EMPTY, _ALIKE = 0.5, 0.01
"""A class expects fewer members than this; two give subjects log-likelihoods this close."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PopulationResult(display.Summarised):
    """What `fit_population` returns. `docs/populations.md` explains the names of its parameters."""

    _population: Population
    _found: estimation.Found

    @functools.cached_property
    def _reported(self) -> Derived:
        return Derived.of(functools.partial(reported, self._population), self._found.estimate)

    @functools.cached_property
    def table(self) -> pd.DataFrame:
        """A row for each number: its `estimate`, `stderr` and `status`."""
        found = self._reported
        columns = {"estimate": found.values, "stderr": found.stderr, "status": found.status}
        return pd.DataFrame(columns).rename_axis("parameter")

    @property
    def params(self) -> dict[str, float]:
        """The estimates by name."""
        return self.table["estimate"].to_dict()

    @property
    def stderr(self) -> dict[str, float]:
        """Their standard errors: inf where not identified, NaN at a bound or if not computed."""
        return self.table["stderr"].to_dict()

    @property
    def covariance(self) -> pd.DataFrame | None:
        """The estimates' covariance, or None if it was not computed."""
        if self._found.estimate.covariance is None:
            return None
        return pd.DataFrame(self._reported.covariance, self.table.index, self.table.index)

    @property
    def log_likelihood(self) -> float:
        """The marginal one, over all subjects."""
        return self._found.estimate.log_likelihood

    @property
    def integration_error(self) -> float:
        """How far that moves with four times the points in each subject's integral."""
        return self._found.error

    @property
    def converged(self) -> bool:
        """Whether the fit ended at an optimum: the best that its search found."""
        return self._found.estimate.converged

    @property
    def n_decisions(self) -> float:
        """The size of the data."""
        return self.demos.n_decisions

    @property
    def mdp(self) -> MDP:
        """The world."""
        return self._population.mdp

    @property
    def demos(self) -> Demonstrations:
        """The decisions."""
        return self._population.demos

    @property
    def shares(self) -> pd.Series:
        """The share of subjects in each class. With no classes there is one, named `""`."""
        chances = np.exp(self._population.shares.log_priors(self._found.estimate.params))
        return pd.Series(chances.mean(0), list(self._population.classes), name=SHARE)

    @functools.cached_property
    def subjects(self) -> pd.DataFrame:
        """A row for each subject, given their decisions, with the population's values as known.

        It has their likeliest `class`, the chance `p(name)` of each, the shrunken estimate and
        `sd(name)` of each parameter that differs between subjects, and their `log_likelihood`.
        """
        params, posteriors = self._found.estimate.params, self._found.posteriors
        joint = estimation.joint(self._population, params, posteriors)
        total = np.logaddexp.reduce(joint, 1)
        table = by_subject(self._population, params, np.exp(joint - total[:, None]), posteriors)
        return table.assign(log_likelihood=total)

    @property
    def agents(self) -> dict[str, Agent]:
        """For each class, its median member with average covariates."""
        classes = self._population.classes
        return {k: classes[k].conditions[0].agent_at(x) for k, x in self._typical().items()}

    @property
    def rewards(self) -> dict[str, Any]:
        """For each class, that member's reward."""
        classes = self._population.classes
        return {k: classes[k].reward_at(x) for k, x in self._typical().items()}

    def _typical(self) -> dict[str, dict[str, Any]]:
        params, places = self._found.estimate.params, self._population.places
        pairs = zip(self._population.classes.items(), places, strict=True)
        return {name: spec.named(params[at]) for (name, spec), at in pairs}

    def intervals(self, *, level: float = 0.95) -> pd.DataFrame:
        """Confidence intervals, as `estimate`, `low` and `high`.

        They are Wald's on the unbounded scale. That of a spread is from a chi-squared law, and that
        of an estimate at a bound is from the profile likelihood.

        Args:
            level: The coverage.
        """
        self._check_errors()
        population, found = self._population, self._found.estimate
        ends = self._reported.intervals(level).rename_axis("parameter")
        for i, entry in enumerate(population.entries):
            if entry.name not in ends.index:
                continue
            value, stderr, status = self.table.loc[entry.name]
            if i in population.spreads and np.isfinite(stderr):
                own = inference.spread_interval(value, stderr, self._members(i), level)
            elif found.status[i] == "at bound" and i in self._reported_as_they_are:
                with Progress() as report:
                    own = inference.from_bound(population, self._found, i, level, report)
                own *= self._reported_as_they_are[i]
            elif status == "at bound":
                own = np.array(self._reported.links[ends.index.get_loc(entry.name)])
            else:
                continue
            ends.loc[entry.name, ["low", "high"]] = own
        return ends

    def _members(self, spread: int) -> float:
        """The effective number of subjects in the classes that have this spread."""
        weights, shares = self._population.weights, self.shares.to_numpy()
        own = [
            shares[position]
            for group in self._population.groups
            for position, places in zip(group.classes, group.places.spreads, strict=True)
            if spread in places
        ]
        return sum(own) * weights.sum() ** 2 / (weights @ weights)

    @functools.cached_property
    def _reported_as_they_are(self) -> dict[int, float]:
        """The entries of the vector whose rows of `table` depend on no other, with their units."""
        found: dict[int, float] = {}
        for group in self._population.groups:
            with_covariates = [one.entry for one in group.moved if np.ptp(one.columns)]
            own = np.delete(group.places.entries, with_covariates, 1)
            found |= dict.fromkeys(own.ravel().tolist(), 1.0)
            for places in group.places.spreads:
                found |= dict(zip(places.tolist(), group.units.tolist(), strict=True))
        return found

    def by_covariates(self, name: str, *, level: float = 0.95) -> pd.DataFrame:
        """The median subject's value, with its interval, at each distinct row of its covariates.

        Args:
            name: A row of `table` that has covariates, such as `"k"` or `"k[naive]"`.
            level: The coverage.
        """
        self._check_errors()
        population = self._population
        slopes = {
            one.name: [
                i
                for i, x in enumerate(population.entries)
                if x.term and x.name.startswith(f"{one.name}:")
            ]
            for one in population.entries
            if not one.term and not one.name.startswith(f"{SHARE}[")
        }
        if name.partition("[")[0] == SHARE or not any(slopes.values()):
            raise InputError(f"{name!r} is no parameter with covariates. Shares are in .subjects.")
        check_choice("parameter with covariates", name, [k for k, x in slopes.items() if x])
        (base,), at = (i for i, x in enumerate(population.entries) if x.name == name), slopes[name]
        term, link = population.entries[at[0]].term, population.entries[base].link
        design = population.designs[
            max((k for k in population.designs if term.startswith(f"{k}:")), key=len)
        ]
        levels = design.variables.drop_duplicates().sort_values(list(design.variables))
        x = (design.matrix - design.matrix.mean()).to_numpy()[levels.index]
        found, ends = self._found.estimate, []
        for rows in np.array_split(x, -(-len(x) // 500)):

            def values(params: np.ndarray, rows: np.ndarray = rows) -> dict[int, Any]:
                own = link.bounded(link.unbounded(params[base]) + rows @ params[at])
                return {i: (value, link) for i, value in enumerate(own)}

            ends.append(Derived.of(values, found).intervals(level))
        return pd.concat(ends).set_axis(levels.set_index(list(levels)).index)

    def contrast(self, weights: Mapping[str, float], *, level: float = 0.95) -> pd.Series:
        """A weighted sum of estimates: its `estimate`, `stderr`, `low`, `high`, and `p` against 0.

        Args:
            weights: By row of `table`, as in `{"k:C(group)[T.b]": 1, "k:C(group)[T.c]": -1}`.
            level: The coverage.
        """
        from scipy import special

        self._check_errors()
        for name in weights or [None]:
            check_choice("parameter", name, self.table.index)
        at, x = self.table.index.get_indexer(list(weights)), np.array(list(weights.values()), float)
        slopes = {one.name for one in self._population.entries if one.term}
        for name, i in zip(weights, at, strict=True):
            if (scale := self._reported.links[i]).name and type(scale) is Link:
                for slope in (one for one in weights if one in slopes):
                    raise InputError(
                        f"{name!r} is on its own scale, and {slope!r} on the unbounded one, so "
                        "their sum means nothing. Use by_covariates for each group's value."
                    )
        value = x @ self._reported.values.to_numpy()[at]
        stderr = np.sqrt(max(x @ self._reported.covariance[np.ix_(at, at)] @ x, 0))
        degrees = self._reported.degrees[at].min()
        half_width = critical(level, degrees)
        with np.errstate(all="ignore"):
            p = 2 * special.stdtr(degrees, -abs(value) / stderr)
        ends = {"low": value - half_width * stderr, "high": value + half_width * stderr}
        return pd.Series({"estimate": value, "stderr": stderr, **ends, "p": p})

    def likelihood_ratios(self, simpler: Any = None) -> pd.DataFrame:
        """Likelihood-ratio tests, with each one's `statistic`, `df`, `design_effect` and `p`.

        By default each term of each formula is dropped in turn, and the rest are fitted again. Each
        `p` allows for all that the standard errors do. That of a spread allows instead for its
        bound at zero, and takes the simpler model as saying all of how subjects differ.

        Args:
            simpler: In place of those, a fit of the same decisions that this one contains, from
                `fit` or `fit_population`. If it has fewer classes there is no `p`: use `compare`.
        """
        self._check_converged()
        rows = self._without_each_term() if simpler is None else {"simpler": self._beside(simpler)}
        table = pd.DataFrame.from_dict(rows, "index", columns=["log_likelihood", "df", "tested"])
        gaps = self.log_likelihood - table["log_likelihood"]
        for name in table.index[gaps < -0.05 - self.integration_error]:
            raise InputError(
                f"The model {'given' if simpler else f'without {name}'} fits better than this one. "
                "Either this one does not contain it, or it needs a fit with more restarts=."
            )
        table = table.assign(statistic=2 * gaps.clip(lower=0))
        tests = [
            inference.likelihood_ratio(self._population, self._found.estimate, *row)
            for row in table[["tested", "df", "statistic"]].itertuples(index=False)
        ]
        table[["p", "design_effect"]] = tests
        if simpler is not None and len(getattr(simpler, "shares", [1])) != len(self.shares):
            table["p"] = np.nan
        return table[["log_likelihood", "statistic", "df", "design_effect", "p"]].rename_axis(
            "without"
        )

    def _without_each_term(self) -> dict[str, tuple[float, int, np.ndarray]]:
        terms = np.array([x.term for x in self._population.entries])
        if not any(terms):
            raise InputError("This fit has no covariates to drop. Pass a simpler fit to test.")
        held = {str(term): np.flatnonzero(terms == term) for term in terms if term}
        with Progress() as report:
            refit = functools.partial(estimation.refitted, self._population, self._found)
            return {
                term: (refit(dict.fromkeys(at.tolist(), 0.0), report), len(at), at)
                for term, at in held.items()
            }

    def _beside(self, simpler: Any) -> tuple[float, int, np.ndarray]:
        if not hasattr(simpler, "_n_parameters") or not display.same_data(simpler, self):
            raise InputError("simpler must be a fit of the same decisions.")
        own, theirs = ({x.partition("[")[0] for x in fit.table.index} for fit in (self, simpler))
        for name in sorted(theirs - own):
            raise InputError(
                f"This fit has no {name!r}, so it does not contain simpler. Use irlnx.compare."
            )
        if not simpler.converged:
            raise InputError(f"simpler did not converge, so it is no test. {simpler.notes[0]}")
        if (df := self._n_parameters - simpler._n_parameters) < 1:
            raise InputError("simpler must have fewer parameters than this fit. Swap the two.")
        # What the classes share in the simpler fit is tested too, by its name in each class.
        added = [x.name not in simpler.table.index for x in self._population.entries]
        return simpler.log_likelihood, df, np.flatnonzero(added & self._population.space.estimated)

    @property
    def _n_parameters(self) -> int:
        rank = self._found.estimate.rank
        return int(self._population.space.estimated.sum()) if rank is None else rank

    @property
    def _evidence(self) -> tuple[float | None, float]:
        """As `FitResult._evidence`."""
        population, effective = self._population, self._found.estimate.effective_parameters
        # Where the model itself says how subjects differ, the two counts differ only by noise.
        if (population.varying or len(population.classes) > 1) and not self.demos._weighted:
            effective = self._n_parameters
        by_subject = population.settings.covariance in ("auto", "cluster", None)
        return effective, len(population.weights) if by_subject else self.n_decisions

    def _check_converged(self) -> None:
        if not self.converged:
            raise InputError(f"The fit did not converge, so it has no tests. {self.notes[0]}")

    def _check_errors(self) -> None:
        self._check_converged()
        if self.covariance is None:
            raise InputError("This fit has no standard errors. Fit it with a covariance=.")

    @functools.cached_property
    def notes(self) -> tuple[str, ...]:
        """What a reader should know before trusting the numbers, and what would help."""
        rows = self.table.index.tolist(), self.table["status"].to_numpy()
        statuses = on_statuses(*rows, list(self.agents.values()))
        correlations = [i for x in self._population.groups for i in x.places.correlations.flat]
        singular = [
            "The random effects' covariance is singular: one of them follows from the others. "
            "Drop correlated=, or let fewer parameters vary."
        ] * ("at bound" in self._found.estimate.status[correlations])
        return (
            *self._found.estimate.notes,
            *self._doubts(),
            *self._on_covariates(),
            *singular,
            *statuses,
            *on_coding(*next(iter(self._population.classes.values())).conditions[0][:3]),
        )

    def _on_covariates(self) -> list[str]:
        population, estimates = self._population, self.table["estimate"]
        notes = []
        for group in population.groups:
            for one in (one for one in group.moved if one.link.name and np.ptp(one.columns)):
                for at in group.places.entries[:, one.entry]:
                    name, typical = population.entries[at].name, self._found.estimate.params[at]
                    with np.errstate(all="ignore"):
                        gap = one.link.unbounded(estimates[name]) - one.link.unbounded(typical)
                    notes += [
                        f"{name} is the value where all covariates are zero, far from any subject. "
                        "Centre them, as in center(age)."
                    ] * (not abs(gap) < _FAR)
        return list(dict.fromkeys(notes))

    def _doubts(self) -> list[str]:
        """Empty and identical classes, and an integral that is not accurate."""
        names, params = list(self._population.classes), self._found.estimate.params
        by_class = estimation.joint(self._population, params, self._found.posteriors)
        by_class -= self._population.shares.log_priors(params)
        members = self.shares * len(by_class)
        notes = [
            f"The class {name!r} is empty, so its parameters mean nothing. Drop it."
            for name in members.index[members < _EMPTY]
        ]
        notes += [
            f"The classes {names[i]!r} and {names[j]!r} are identical: they fit every subject "
            "alike, so their shares mean nothing. Drop one."
            for i, j in itertools.combinations(range(len(names)), 2)
            if abs(by_class[:, i] - by_class[:, j]).mean() < _ALIKE
        ]
        if self.integration_error > estimation.allowed_error(self._population):
            notes.append(
                f"The integral is rough: with more points the log-likelihood moves by "
                f"{self.integration_error:.2g}. Raise draws= above {self._found.draws}."
            )
        return notes

    @property
    def _scales(self) -> list[str]:
        """The parameters that have covariates or random effects, as in `log k`."""
        specs = list(self._population.classes.values())
        names = (
            f"{one.link.name} {specs[group.classes[0]].names[one.entry].partition('[')[0]}".strip()
            for group in self._population.groups
            for one in group.moved
        )
        return list(dict.fromkeys(names))

    @property
    def _errors(self) -> str:
        if self.covariance is None:
            return "none"
        if self._found.estimate.clusters:
            return "cluster"
        return str(self._population.settings.covariance).replace("auto", "hessian")

    def _shown(self) -> tuple[dict[str, str], pd.DataFrame, tuple[str, ...]]:
        facts = {
            f"Class {name}" if name else "Typical agent": display.described(agent, self.mdp)
            for name, agent in self.agents.items()
        }
        population = self._population
        if self._scales:
            facts["Differences in"] = ", ".join(self._scales)
        facts["Decisions"] = f"{self.n_decisions:,.10g}, by {len(population.shares.x):,} subjects"
        if self.demos._weighted:
            facts["Decisions"] += ", with sampling weights"
        facts["Log-likelihood"] = f"{self.log_likelihood:.3f}"
        if self._found.draws:
            facts["Integral"] = f"{self._found.draws:,} points, error {self.integration_error:.2g}"
        facts["Converged"] = "yes" if self.converged else "NO"
        facts["Standard errors"] = display.errors(self._errors, self._found.estimate)
        return facts, display.estimates(self.table), self.notes
