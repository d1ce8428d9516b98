"""The model worked out slowly from its definitions, in NumPy, sharing no code with the kernels."""

import functools
import itertools

import numpy as np


class Oracle:
    """One agent in one world. `d` is a plain function of time."""

    def __init__(self, mdp, reward, d, backup="max", beta=1.0):
        self.p = mdp.matrix.toarray().reshape(mdp.n_states, mdp.n_actions, -1)
        self.available = mdp.available
        self.reward = np.where(mdp.available, np.asarray(reward), 0)
        self.d, self.backup, self.beta = d, backup, beta
        self.sophisticated = functools.cache(self._sophisticated)

    def finish(self, q):
        return np.where(
            self.available, q, np.where(self.available.any(1, keepdims=True), -np.inf, 0)
        )

    def play(self, q, backup=None):
        """A later self's policy and its entropy bonus."""
        backup = backup or self.backup
        policy, bonus = np.zeros_like(self.reward), np.zeros(len(q))
        for s in np.flatnonzero(self.available.any(1)):
            options = self.available[s]
            gap = q[s, options] - q[s, options].max()
            odds = (gap > -1e-12) * 1.0 if backup == "max" else np.exp(self.beta * gap)
            policy[s, options] = chances = odds / odds.sum()
            if backup == "soft":
                bonus[s] = -sum(p * np.log(p) for p in chances if p > 0) / self.beta
        return policy, bonus

    def q_under(self, plays, start=0):
        """Present value at time `start` of each action, followed by `plays`, summed forwards."""
        total, where = self.d(start) * self.reward, self.p
        for n, (policy, bonus) in enumerate(plays, start + 1):
            total = total + self.d(n) * where @ ((policy * self.reward).sum(1) + bonus)
            where = where @ np.einsum("sa,sat->st", policy, self.p)
        return total

    def resolute(self, end):
        """Q at times 0 to `end` - 1, of an agent whose last decision is at `end` - 1."""
        qs, present = [], np.zeros(len(self.p))
        for t in reversed(range(end)):
            unit = self.d(t) or 1
            q = (self.d(t) * self.reward + self.p @ present) / unit
            policy, bonus = self.play(q, None if self.d(t) else "max")
            present = unit * ((policy * q).sum(1) + bonus)
            qs.insert(0, self.finish(q))
        return np.array(qs)

    def naive(self, left):
        return self.resolute(left)[0]

    def _sophisticated(self, left):
        later = [self.play(self.sophisticated(n)) for n in range(left - 1, 0, -1)]
        return self.finish(self.q_under(later))

    def best_of_all_plans(self, end):
        """Q_0 under "max", by trying every deterministic plan for the later steps."""
        choices = [np.flatnonzero(row) if row.any() else [0] for row in self.available]
        rules = [np.eye(self.reward.shape[1])[list(rule)] for rule in itertools.product(*choices)]
        plans = itertools.product(rules, repeat=end - 1)
        return self.finish(np.max([self.q_under([(r, 0) for r in plan]) for plan in plans], 0))
