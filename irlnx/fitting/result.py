"""What a fit found."""

import dataclasses
import html
import textwrap
from typing import Any

import numpy as np
import pandas as pd

from irlnx.model import MDP, Agent
from irlnx.rewards import RewardModel

_SHOWN = 30
"""Most parameters that a summary lists."""

_WIDTH = 88


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FitResult:
    """What `fit` returns. Its numbers are NumPy's, in the precision of the fit.

    Attributes:
        params: The estimates by name.
        stderr: Their standard errors: inf where not identified, NaN at a bound or if not computed.
        table: A row for each estimated number: `estimate`, `stderr` and `status`, which is `"ok"`,
            `"not identified"`, `"unbounded"`, `"at bound"` or `"unchecked"`.
        covariance: Their covariance, or None if it was not computed.
        log_likelihood: The total over all decisions.
        converged: Whether the fit ended at an optimum, which may be local.
        notes: What a reader should know before trusting the numbers, and what would help.
        steps: The optimiser's iterations.
        n_decisions: The size of the data.
        reward: The fitted reward.
        agent: The agent, with its fitted parameters.
        model: The reward model, bound to `mdp`.
        mdp: The world.
    """

    params: dict[str, Any]
    stderr: dict[str, Any]
    table: pd.DataFrame
    covariance: pd.DataFrame | None
    log_likelihood: float
    converged: bool
    notes: tuple[str, ...]
    steps: int
    n_decisions: float
    reward: Any
    agent: Agent
    model: RewardModel
    mdp: MDP
    _covariance_kind: str | None

    def summary(self) -> str:
        """The fit as text."""
        facts = "\n".join(f"{name:<16}{value}" for name, value in self._facts().items())
        notes = [textwrap.fill(f"Note: {n}", _WIDTH, subsequent_indent="  ") for n in self.notes]
        return "\n\n".join([facts, self._shown().to_string(), *notes])

    def _facts(self) -> dict[str, str]:
        mean = self.log_likelihood / self.n_decisions
        return {
            "Agent": f"{self.agent.stance}, {self.agent.discount!r}, "
            f"beta={self.agent.beta:.6g}, backup={self.agent.backup!r}",
            "Decisions": f"{self.n_decisions:,.10g}",
            "Log-likelihood": f"{self.log_likelihood:.3f} ({mean:.4f} per decision)",
            "Converged": f"{'yes' if self.converged else 'NO'}, after {self.steps} steps",
            "Standard errors": self._covariance_kind or "none",
        }

    def _shown(self) -> pd.DataFrame:
        """The table as text. Of a long one, the end is kept: the agent's parameters are there."""
        shown = self.table.rename_axis(None)
        shown = shown.assign(
            estimate=shown["estimate"].map("{:.6g}".format),
            stderr=shown["stderr"].map(lambda x: "-" if np.isnan(x) else f"{x:.4g}"),
        )
        if shown["status"].isin(["ok", "unchecked"]).all():
            shown = shown.drop(columns="status")
        if len(shown) <= _SHOWN:
            return shown
        gap = pd.DataFrame("", [f"({len(shown) - 15} more in .table)"], shown.columns)
        return pd.concat([shown[:10], gap, shown[-5:]])

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        facts = pd.Series(self._facts()).to_frame().to_html(header=False)
        notes = "".join(f"<p><b>Note:</b> {html.escape(note)}</p>" for note in self.notes)
        return facts + self._shown().to_html() + notes
