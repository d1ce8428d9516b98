"""What a fit found, and what can be asked of it."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
import pandas as pd

from irlnx import compiling, prediction
from irlnx.agent import Agent
from irlnx.data import Demonstrations
from irlnx.discounts import Discount
from irlnx.errors import ConvergenceWarning, InputError, check_choice, check_count
from irlnx.estimation import bootstrap, intervals, profiles
from irlnx.estimation.diagnosis import (
    BRACKETED,
    FEW_CLUSTERS,
    NOT_IDENTIFIED,
    UNBOUNDED,
    Estimate,
)
from irlnx.estimation.fitted import Fitted
from irlnx.estimation.maximum import estimate
from irlnx.likelihood.specification import Specification
from irlnx.likelihood.units import is_weighted, needs_clusters
from irlnx.progress import Progress
from irlnx.results import display
from irlnx.results.changes import UnderChanges
from irlnx.results.notes import notes_on, on_coding
from irlnx.rewards import Linear, RewardModel
from irlnx.worlds import MDP
from irlnx.worlds.checks import as_numbers


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FitResult(UnderChanges, display.Summarised):
    """What `fit` returns. Its numbers are NumPy's, in float64."""

    _spec: Specification
    _estimate: Estimate
    _condition: int = 0
    _draws: dict[Any, np.ndarray] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def params(self) -> dict[str, Any]:
        """The estimates by name."""
        return self._spec.named(self._estimate.params)

    @functools.cached_property
    def stderr(self) -> dict[str, Any]:
        """Their standard errors: inf where not identified, NaN at a bound or if not computed."""
        return self._spec.named(self._estimate.stderr)

    @functools.cached_property
    def table(self) -> pd.DataFrame:
        """A row for each estimated number: its `estimate`, `stderr` and `status`."""
        found = self._estimate
        columns = {"estimate": found.params, "stderr": found.stderr, "status": found.status}
        return pd.DataFrame(columns, self._spec.names)[self._estimated]

    @functools.cached_property
    def covariance(self) -> pd.DataFrame | None:
        """The estimates' covariance, or None if it was not computed."""
        if (matrix := self._estimate.covariance) is None:
            return None
        covered = self._estimate.covered
        shown, names = self._estimated[covered], self._spec.names[covered & self._estimated]
        return pd.DataFrame(matrix[shown][:, shown], names, names)

    @functools.cached_property
    def optima(self) -> pd.DataFrame:
        """A row for each optimum that the data do not reject, with its `log_likelihood`."""
        rows = [[*params[self._estimated], height] for height, params in self._estimate.accepted]
        return pd.DataFrame(rows, columns=[*self.table.index, "log_likelihood"])

    @property
    def log_likelihood(self) -> float:
        """The total over all decisions."""
        return self._estimate.log_likelihood

    @property
    def converged(self) -> bool:
        """Whether the fit ended at an optimum: the best that its search found."""
        return self._estimate.converged

    @property
    def steps(self) -> int:
        """The optimiser's iterations."""
        return self._estimate.steps

    @property
    def n_decisions(self) -> float:
        """The size of the data."""
        return self._estimate.n_decisions

    @functools.cached_property
    def notes(self) -> tuple[str, ...]:
        """What a reader should know before trusting the numbers, and what would help."""
        coding = on_coding(self.mdp, self.demos, self.model)
        return (*notes_on(self._estimate, self._spec), *coding)

    @property
    def mdp(self) -> MDP:
        """The world."""
        return self._spec.conditions[self._condition].mdp

    @property
    def demos(self) -> Demonstrations:
        """The decisions."""
        return self._spec.conditions[self._condition].demos

    @functools.cached_property
    def model(self) -> RewardModel:
        """The reward model, bound to `mdp`."""
        return self._spec.conditions[self._condition].model.bind(self.mdp)

    @functools.cached_property
    def agent(self) -> Agent:
        """The agent, with its fitted parameters."""
        return self._spec.conditions[self._condition].agent_at(self.params)

    @functools.cached_property
    def reward(self) -> Any:
        """The fitted reward."""
        return self._spec.reward_at(self.params, self._condition)

    def intervals(
        self,
        method: str | None = None,
        *,
        level: float = 0.95,
        names: Iterable[str] | None = None,
        draws: int = 200,
        by: str | None = None,
    ) -> pd.DataFrame:
        """Confidence intervals, as the columns `estimate`, `low`, `high` and `method`.

        If a profile interval is in several pieces, `low` and `high` span them all, and a column
        `pieces` lists them.

        Args:
            method: `"wald"`, from the standard errors; `"profile"`, by likelihood ratio; or
                `"bootstrap"`, by percentiles. By default each parameter gets what is right for it:
                Wald's where the log-likelihood is a parabola, and elsewhere the profile, which for
                few decisions is widened to span a posterior's interval too.
            level: The coverage.
            names: Some of the rows of `table`; by default all.
            draws: For the bootstrap, how many.
            by: For the bootstrap, `"subject"` or `"episode"`; by default subjects, if known.
        """
        found, wanted = self._estimate, self._entries(names)
        self._check_method(method)
        resampled = self._bootstrapped(method)[wanted]
        fitted = self._with_its_noise
        ends, methods = fitted.wald(level)[wanted], np.full(len(wanted), "bootstrap", object)
        pieces = {}
        if (at := np.flatnonzero(~resampled)).size:
            with Progress() as report:
                (own,) = intervals.find([fitted], wanted[at], method, level, report)
            ends[at], methods[at] = own.ends, own.methods
            pieces = {at[i]: x for i, x in own.pieces.items()}
        if (at := resampled & (found.status[wanted] != UNBOUNDED)).any():
            drawn, units = self._resampled(draws, by), self._spec.units.counts(by).shape[0]
            ends[at] = bootstrap.percentiles(fitted, drawn, level, units)[wanted[at]]
        columns = {"estimate": found.params[wanted], "low": ends[:, 0], "high": ends[:, 1]}
        columns["method"] = methods
        if pieces:
            columns["pieces"] = [pieces.get(i, [tuple(x)]) for i, x in enumerate(ends.tolist())]
        return pd.DataFrame(columns, self._spec.names[wanted])

    def bootstrap(self, draws: int = 200, *, by: str | None = None) -> pd.DataFrame:
        """The estimates from `draws` resamplings of whole subjects or episodes, as one batch.

        One is NaN where its fit failed, and inf where that draw's data do not identify it.

        Args:
            draws: How many resamplings.
            by: `"subject"` or `"episode"`; by default subjects, if known.
        """
        return pd.DataFrame(
            self._resampled(draws, by)[:, self._estimated], columns=self.table.index
        )

    def profile(self, name: str, values: Any = None) -> pd.Series:
        """The highest log-likelihood with one parameter held at each of some values.

        Args:
            name: A row of `table`.
            values: By default 33, which span four standard errors either side of each optimum.
        """
        spec, found, (entry,) = self._spec, self._estimate, self._entries([name])
        if values is None:
            span = self._fitted.step_size[entry] * np.linspace(-4, 4, 33)
            span *= 1 if np.isfinite(found.stderr[entry]) else 5
            around = np.add.outer([params[entry] for _, params in found.accepted], span).ravel()
            values = np.unique(self._fitted.within_range([entry], around))
        values, space = np.atleast_1d(as_numbers("values", values)), spec.objective.space
        low, high = space.low[entry], space.high[entry]
        if not values.size or not np.all(np.isfinite(values) & (values >= low) & (values <= high)):
            raise InputError(f"The values of {name} must be finite, and from {low:g} to {high:g}.")
        with Progress() as report:
            heights = profiles.curve(self._fitted, entry, values, report)
        return pd.Series(heights, pd.Index(values, name=name), name="log_likelihood")

    def discount_band(
        self, steps: Any = 30, method: str | None = None, *, level: float = 0.95, draws: int = 200
    ) -> pd.DataFrame:
        """d(t), with `low` and `high` at each t.

        It spans the curves within the intervals of the discount's parameters. For several, a
        bootstrap or their joint normal law gives a narrower band, and is used if it can be.

        Args:
            steps: The last t; or a list of delays, which need not be whole.
            method: As for `intervals`.
            level: The coverage.
            draws: For the bootstrap, how many.
        """
        if not isinstance(self.agent.discount, Discount):
            raise InputError("This agent has an aggregator, and no discount. See .intervals().")
        condition, found = self._spec.conditions[self._condition], self._estimate
        own = tuple(name + condition.suffix for name in self.agent.discount.params)
        rows = [x for x in self.table.index if x in own or x.rpartition("[")[0] in own]
        at, t = self._entries(rows), as_delays(steps)
        sure, tails = np.all(found.status[at] == "ok"), (1 + np.array([-level, level])) / 2
        self._check_method(method)
        points = np.full((1, len(at)), np.nan)
        if len(at) > 1 and sure and method != "profile":
            points = self._drawn(method or True, level, 4096, draws, at).params[:, at]
        if not np.isfinite(points).all():
            ends = self.intervals(method, level=level, names=rows, draws=draws)[["low", "high"]]
            ranges = np.stack([self._spec.objective.space.low, self._spec.objective.space.high], 1)
            ends = ends.where(ends.notna(), ranges[at])
            corners = itertools.product(*ends.to_numpy()) if len(at) <= 8 else ends.to_numpy().T
            points, tails = np.clip(list(corners), -1e12, 1e12), np.array([0, 1])
        vectors = np.tile(found.params, (len(points), 1))
        vectors[:, at] = self._fitted.within_range(at, points.T).T
        discounts = condition.agent_at(self._spec.layout.unpack(np.vstack([found.params, vectors])))
        with self._spec.settings.precision():
            found_curves = compiling.run(
                _weights, discounts.discount, t, work=len(vectors) * len(t)
            )
        curves = np.broadcast_to(found_curves, (1 + len(vectors), len(t)))
        low, high = np.nanquantile(curves[1:], tails, 0)
        return pd.DataFrame(
            {"estimate": curves[0], "low": low, "high": high}, pd.Index(t, name="t")
        )

    def predict(self, demos: Demonstrations | None = None) -> pd.DataFrame:
        """A row for each decision, by default of the fitted data, with its `probability` and `q`.

        Each action's own are in columns such as `probability[wait]` and `q[wait]`.

        Args:
            demos: The decisions; by default those that were fitted.
        """
        demos = self.demos if demos is None else demos
        self._caution(changed=False)
        with self._spec.settings.precision():
            return self._by_decision(demos)

    def _by_decision(self, demos: Demonstrations) -> pd.DataFrame:
        found = prediction.by_decision(self.mdp, self.reward, self.agent, demos)
        return prediction.with_decisions(demos, found)

    def _caution(self, changed: bool, stacklevel: int = 3) -> None:
        status = self._estimate.status[self._estimated]
        if not self.converged:
            text = f"This prediction is from a fit that did not converge. {self.notes[0]}"
            warnings.warn(text, ConvergenceWarning, stacklevel=stacklevel)
        elif changed and np.isin(status, (NOT_IDENTIFIED, UNBOUNDED, BRACKETED, "unchecked")).any():
            cause = "may not" if "unchecked" in status else "do not"
            warnings.warn(
                f"The data {cause} pin down this fit (see its table), and other estimates that fit "
                "as well can predict other behaviour after this change.",
                stacklevel=stacklevel,
            )

    @property
    def _fitted(self) -> Fitted:
        return Fitted(self._spec.objective, self._spec.settings, self._estimate)

    @functools.cached_property
    def _with_its_noise(self) -> Fitted:
        """`_fitted`, with what clusters and the dynamics add, even if errors were not asked for."""
        spec, fitted = self._spec, self._fitted
        if spec.settings.covariance is not None or spec.settings.stops_early:
            return fitted
        clustered = needs_clusters("auto", [x.demos for x in spec.conditions])
        if not (clustered or spec.allows_for_dynamics):
            return fitted
        settings = spec.settings._replace(covariance="auto", restarts=0, search=False, anneal=False)
        clusters, start = [spec.units.clusters() if clustered else None], self._estimate.params
        with Progress() as report:
            (again,) = estimate(
                [spec.objective], settings, report, clusters, start, spec.first_stage
            )
        names = ("clusters", "degrees", "design_effect", "inflation")
        noise = {name: getattr(again, name) for name in names}
        return fitted._replace(estimate=self._estimate._replace(**noise))

    @property
    def _estimated(self) -> np.ndarray:
        return self._spec.objective.space.estimated

    @property
    def _n_parameters(self) -> int:
        return len(self.table) if self._estimate.rank is None else self._estimate.rank

    @property
    def _evidence(self) -> tuple[float | None, float]:
        """The effective number of parameters if it was measured, and that of independent units."""
        found, demos = self._estimate, [x.demos for x in self._spec.conditions]
        units: float | None = found.clusters
        if self._spec.settings.covariance is None and needs_clusters("auto", demos):
            units = self._spec.units.clusters().size
        return found.effective_parameters, units or self.n_decisions

    def _entries(self, names: Iterable[str] | None) -> np.ndarray:
        """The places in the vector of parameters of these rows of `table`."""
        if not self.converged:
            raise InputError(f"The fit did not converge, so it has no intervals. {self.notes[0]}")
        return self._spec.entries(names)

    def _check_method(self, method: str | None) -> None:
        check_choice("method", method or "wald", intervals.METHODS)
        if method == "wald" and self.covariance is None:
            raise InputError("This fit has no standard errors. Use 'profile' or 'bootstrap'.")

    def _bootstrapped(self, method: str | None) -> np.ndarray:
        """Which entries get the bootstrap's interval.

        By default they are those that need clusters, if the fit has not measured how those vary.
        """
        if method is not None or self._spec.settings.stops_early:
            return np.full(self._spec.layout.size, method == "bootstrap")
        found, demos = self._with_its_noise.estimate, [x.demos for x in self._spec.conditions]
        clustered = needs_clusters(self._spec.settings.covariance or "auto", demos)
        unmeasured = clustered and found.degrees is None and all(x.n_episodes for x in demos)
        return unmeasured & np.isnan(found.stderr) & (found.status != FEW_CLUSTERS)

    def _resampled(self, draws: int, by: str | None) -> np.ndarray:
        self._entries(())
        if (draws, by) not in self._draws:
            with Progress() as report:
                found = bootstrap.resample(self._fitted, draws, self._spec.units.counts(by), report)
            self._draws[draws, by] = found
        return self._draws[draws, by]

    def _truth(self) -> dict[str, float]:
        """Those true values that the fit's parameters stand for, if the data were simulated."""
        if (truth := self.demos._truth) is None or len(self._spec.conditions) > 1:
            return {}
        alike = truth["kind"] == type(self.agent.discount).__name__
        known = {
            name: float(value)
            for name, value in truth["params"].items()
            if np.ndim(value) == 0 and (alike or name in ("beta", "lapse"))
        }
        # Choices show beta times the reward, so at another fixed beta the true weights are others.
        scale = 1 if "beta" in self.params else truth["params"]["beta"] / self.agent.beta
        scales = scale == 1 or not self.agent._tells_outcomes_apart
        if (
            type(self.model) is Linear
            and self.model._mdp is None
            and scales
            and not isinstance(truth["reward"], dict)
        ):
            features, reward = (
                x[self.mdp.available] for x in (self.model.features, scale * truth["reward"])
            )
            weights, _, rank, _ = np.linalg.lstsq(features, reward)
            if (
                rank == len(weights)
                and abs(features @ weights - reward).max() <= 1e-6 * abs(reward).max()
            ):
                known |= dict(zip(self.model.names, weights.round(12).tolist(), strict=True))
        return known

    @property
    def _errors(self) -> str:
        if self.covariance is None:
            return "none"
        if self._estimate.clusters:
            return "cluster"
        if self._spec.objective.space.nuisance:
            return "opg"
        return str(self._spec.settings.covariance).replace("auto", "hessian")

    def _shown(self) -> tuple[dict[str, str], pd.DataFrame, tuple[str, ...]]:
        mean, sets = self.log_likelihood / self.n_decisions, len(self._spec.conditions)
        facts = {
            "Agent": display.described(self.agent, self.mdp),
            "Decisions": f"{self.n_decisions:,.10g}"
            + f", in {sets} sets that share the reward" * (sets > 1),
            "Log-likelihood": f"{self.log_likelihood:.3f} ({mean:.4f} per decision)",
            "Converged": f"{'yes' if self.converged else 'NO'}, after {self.steps} steps",
            "Standard errors": display.errors(self._errors, self._estimate),
        }
        if is_weighted([x.demos for x in self._spec.conditions]):
            facts["Decisions"] += ", with sampling weights"
        if hidden := len(self.table) - len(shown := display.reported(self)):
            facts["Weights"] = f"{hidden:,}, which are in .table and have no errors"
        if self._spec.objective.penalty is not None:
            facts["Penalty"] = f"{self._estimate.penalty:.3f}, which is not in the log-likelihood"
        if share := self._spec.settings.held_out:
            facts["Stopped"] = f"where {share:.0%} of the episodes, held out, were predicted best"
        return facts, display.estimates(shown, self._truth()), self.notes


def as_delays(steps: Any) -> np.ndarray:
    """All whole times up to `steps`, or the delays that it lists."""
    if np.ndim(steps) == 0:
        return np.arange(check_count("steps", steps, most=10**5) + 1)
    delays = as_numbers("steps", steps)
    if delays.ndim != 1 or not np.all((delays >= 0) & (delays < np.inf)):
        raise InputError("steps must be the last t, or a list of finite delays from 0.")
    return np.asarray(steps)


def _weights(discount: Discount, times: jax.Array) -> jax.Array:
    return discount(times)
