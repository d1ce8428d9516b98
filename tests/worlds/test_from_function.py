"""Worlds of variables, against the same worlds written out state by state."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest

import irlnx
from irlnx import MDP, Agent, Demonstrations, Grid, InputError, Markov, aggregators, discounts
from irlnx.kernels import dynamics
from irlnx.rewards import Linear, of_variables
from irlnx.worlds.variables import building

STANCES = ("resolute", "naive", "sophisticated")
ACTIONS = ["rest", "work", "sell"]
MOODS = ["low", "high"]


class Shop:
    """A random world with a stock, a mood and a price that moves by itself."""

    def __init__(self, seed, horizon=4, size=9):
        rng = np.random.default_rng(seed)
        self.horizon, self.size = horizon, size
        self.jump = rng.integers(-2, 3, (horizon, 3, 2))
        self.luck = rng.uniform(0.1, 0.9, (horizon, size))
        self.chain = rng.dirichlet(np.ones(3), 3)
        self.pay = rng.normal(size=(horizon + 1, size, 3))

    def step(self, x, action):
        a, chance = ACTIONS.index(action), self.luck[x["time"], x["stock"]]
        good, bad = (np.clip(x["stock"] + j, 0, self.size - 1) for j in self.jump[x["time"], a].T)
        return [(chance, {"stock": good, "mood": "high"}), (1 - chance, {"stock": bad})]

    def features(self, x, action):
        own = self.pay[x["time"], x["stock"], ACTIONS.index(action)]
        return {"pay": own * x["price"] + (x["mood"] == "high")}

    def world(self, **keywords):
        variables = {
            "price": Markov([1, 2, 4], self.chain),
            "stock": range(self.size),
            "mood": MOODS,
        }
        return MDP.from_function(
            self.step,
            variables,
            ACTIONS,
            available=lambda x, action: (action != "sell") | (x["stock"] > 1),
            terminal=lambda x: (x["stock"] == 0) & (x["price"] == 4),
            horizon=self.horizon,
            **keywords,
        )

    def table(self, final=False):
        """The world with time folded into each label, by plain loops, and its reward by label."""
        rows, reward = {}, {}
        times = range(self.horizon + final)
        for t, p, s, m in itertools.product(times, range(3), range(self.size), MOODS):
            here, price = f"{t},{[1, 2, 4][p]},{s},{m}", [1, 2, 4][p]
            if t == self.horizon or (s == 0 and price == 4):
                if final:
                    rows[here, "end", "over"], reward[here, "end"] = 1, 0.3 * s - t
                continue
            for a, action in enumerate(ACTIONS[: 3 if s > 1 else 2]):
                reward[here, action] = self.pay[t, s, a] * price + (m == "high")
                outcomes = [(self.luck[t, s], 0, "high"), (1 - self.luck[t, s], 1, m)]
                for (chance, j, mood), q in itertools.product(outcomes, range(3)):
                    stock = min(max(s + self.jump[t, a, j], 0), self.size - 1)
                    there = f"{t + 1},{[1, 2, 4][q]},{stock},{mood}"
                    if not final and (t + 1 == self.horizon or (stock, q) == (0, 2)):
                        there = "over"
                    key = here, action, there
                    rows[key] = rows.get(key, 0) + chance * self.chain[p, q]
        table = pd.DataFrame([(*k, x) for k, x in rows.items()])
        table.columns = ["state", "action", "next_state", "probability"]
        mdp = MDP.from_table(table, terminal="over", actions=ACTIONS + ["end"] * final)
        paid = pd.Series(reward).unstack().reindex(mdp.states, columns=mdp.actions).fillna(0)
        return mdp, paid.to_numpy()


def check_same_q(shop, mdp, agent, final=False):
    model = Linear.from_function(
        shop.features,
        mdp,
        final=(lambda x: {"pay": 0.3 * x["stock"] - x["time"]}) if final else None,
    )
    found = np.asarray(irlnx.q_values(mdp, model({"pay": 1.0}), agent))
    table, reward = shop.table(final)
    expected = np.asarray(irlnx.q_values(table, reward, agent))
    acts = np.flatnonzero(~mdp.terminal)
    at = table.states.get_indexer([",".join(map(str, x)) for x in mdp.states[acts]])
    assert (at >= 0).all()
    if expected.ndim == 3:
        expected = expected[mdp.states[acts].get_level_values("time"), at]
    else:
        expected = expected[at]
    np.testing.assert_allclose(found[acts], expected, atol=1e-9)


@pytest.mark.parametrize("storage", ["listed", "factored", "layered"])
@pytest.mark.parametrize("stance", STANCES)
def test_a_world_from_a_function_is_the_same_world_as_a_table(x64, monkeypatch, stance, storage):
    if storage == "factored":
        monkeypatch.setattr(building, "MOST_LISTED", 0)
    if storage == "layered":
        monkeypatch.setattr(dynamics, "_MOST_STORED_TWICE", 0)
    seed = 3 * STANCES.index(stance) + len(storage)
    rng = np.random.default_rng(seed)
    discount = [discounts.Hyperbolic(0.7), discounts.QuasiHyperbolic(0.5, 0.9)][seed % 2]
    agent = Agent(discount, stance, 1.3, ["max", "soft", "boltzmann"][rng.integers(3)])
    final = bool(rng.integers(2))
    initial = {"price": 2, "stock": 4, "mood": "low"} if rng.integers(2) else None
    shop = Shop(seed)
    mdp = shop.world(initial=initial, final=final)
    assert mdp._is_factored == (storage == "factored")
    check_same_q(shop, mdp, agent, final)
    assert "_in_full" not in vars(mdp)


@pytest.mark.parametrize(
    "agent",
    [
        Agent(aggregators.Mean(), backup="boltzmann"),
        Agent(discounts.Vector([1, 0, 0.5, 0.2]), "resolute", risk=irlnx.risk.CVaR(0.4)),
    ],
    ids=["aggregator", "risk"],
)
def test_an_agent_that_needs_each_transition_gets_them_in_a_factored_world(x64, monkeypatch, agent):
    monkeypatch.setattr(building, "MOST_LISTED", 0)
    shop = Shop(1)
    check_same_q(shop, shop.world(), agent)


def inventory(n_actions, **keywords):
    chain = Markov([1.0, 2.0], [[0.9, 0.1], [0.3, 0.7]])
    variables = {"stock": range(20), "price": chain, "demand": Markov([0, 1, 2], [0.2, 0.5, 0.3])}

    def step(x, order):
        return {"stock": np.clip(x["stock"] + order - x["demand"], 0, 19)}

    mdp = MDP.from_function(step, variables, range(n_actions), **keywords)
    model = Linear.from_function(
        lambda x, order: {"cost": order * x["price"], "sold": np.minimum(x["stock"], x["demand"])},
        mdp,
    )
    return mdp, model


@pytest.mark.parametrize("n_actions", [3, 18])
def test_holding_time_as_an_axis_or_as_a_variable_gives_one_likelihood(x64, monkeypatch, n_actions):
    agent = Agent(discounts.QuasiHyperbolic(0.6, 0.9), backup="soft")
    weights = {"cost": -0.4, "sold": 1.5}
    listed, model = inventory(n_actions, horizon=3)
    table = irlnx.simulate(0, listed, model(weights), agent, 30).to_frame()

    def value_and_gradient(mdp, model):
        demos = Demonstrations.from_table(table, mdp)
        found = jax.value_and_grad(lambda w: irlnx.log_likelihood(mdp, model(w), agent, demos))
        return jax.tree.leaves(found(weights))

    expected = value_and_gradient(listed, model)
    monkeypatch.setattr(building, "MOST_LISTED", 0)
    monkeypatch.setattr(irlnx.rewards.linear, "MOST_DENSE", 0)
    np.testing.assert_allclose(value_and_gradient(*inventory(n_actions, horizon=3)), expected)
    monkeypatch.setattr(building, "MOST_REPEATED", 0)
    mdp, model = inventory(n_actions, horizon=3)
    assert (mdp.horizon, mdp.n_states) == (3, 120)
    assert isinstance(model, of_variables.LinearByAction)
    np.testing.assert_allclose(value_and_gradient(mdp, model), expected)
    assert mdp.with_time().states.equals(listed.states)
    with pytest.raises(InputError, match="with_time"):
        Linear.from_function(lambda x, order: {"late": x["time"]}, mdp)


def test_a_factored_world_with_no_horizon_is_solved_drawn_and_saved(x64, monkeypatch, tmp_path):
    agent = Agent(discounts.Exponential(0.9), backup="soft")
    listed, model = inventory(3)
    reward = model({"cost": -0.4, "sold": 1.5})
    monkeypatch.setattr(building, "MOST_LISTED", 0)
    irlnx.save(tmp_path / "w.irlnx", inventory(3)[0])
    mdp = irlnx.load(tmp_path / "w.irlnx")
    assert mdp._is_factored
    assert repr(mdp) == repr(listed)
    policy = irlnx.policy(mdp, reward, agent)
    np.testing.assert_allclose(policy, irlnx.policy(listed, reward, agent), atol=1e-9)
    demos = irlnx.simulate(0, mdp, policy=policy, episodes=20_000, steps=3)
    visits = np.asarray(irlnx.occupancy(listed, policy, steps=3))
    assert abs(demos.counts(3) / 20_000 - visits).max() < 0.003
    table = demos[:5].to_frame()
    Demonstrations.from_table(table, mdp)
    with pytest.raises(InputError, match="probability zero"):
        Demonstrations.from_table(table.assign(stock=[0, 19, 0] * 5), mdp)
    assert "_in_full" not in vars(mdp)


def counter(step=lambda x, action: {"n": x["n"] + action}, **keywords):
    keywords = {"initial": {"n": 0}, "horizon": 3} | keywords
    return MDP.from_function(step, {"n": range(4)}, [0, 1], **keywords)


def test_only_states_that_can_be_reached_are_kept():
    assert counter().states[:-1].tolist() == [(0, 0), (1, 0), (1, 1), (2, 0), (2, 1), (2, 2)]
    even = MDP.from_function(
        lambda x, a: {"n": (x["n"] + 2) % 10}, {"n": range(10**12)}, ["go"], initial={"n": 4}
    )
    assert even.states.get_level_values("n").tolist() == [0, 2, 4, 6, 8]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (
            lambda x, a: {"n": x["n"] - a},
            r"state \(time=0, n=0\), action 1, the next value of 'n' is -1",
        ),
        (lambda x, a: {"n": x["n"] + a / 2}, "next value of 'n' is 0.5"),
        (lambda x, a: [(0.5, {}), (0.2 + 0.3 * (a == 0), {})], r"n=0\), action 1 sum to 0.7"),
        (lambda x, a: [(1.5, {}), (-0.5, {})], "is -0.5; it must lie in"),
        (lambda x, a: {"m": 1}, "step changes 'm' in state"),
        (lambda x, a: {"n": x["nn"]}, "Did you mean 'n'"),
        (lambda x, a: {"n": 1 if x["n"] > 0 else 0}, "np.where"),
        (lambda x, a: None, "Return a dict"),
        (lambda x, a: {"n": [0, 1, 2, 3, 0]}, r"shape \(5,\)"),
        (lambda x, a: {"time": 2}, "moves by itself"),
    ],
)
def test_a_mistake_in_step_names_its_place(step, message):
    with pytest.raises(InputError, match=message):
        counter(step)


def test_decisions_that_the_world_rules_out_name_their_row_and_variables(tmp_path):
    def read(text):
        (tmp_path / "d.csv").write_text("episode,n,action\n" + text)
        return Demonstrations.from_table(tmp_path / "d.csv", counter())

    assert read("a,0,1\na,1,0\n").to_frame()[["time", "n"]].to_numpy().tolist() == [[0, 0], [1, 1]]
    with pytest.raises(InputError, match=r"line 3: state \(time=1, n=3\) cannot be reached"):
        read("a,0,1\na,3,0\n")
    with pytest.raises(InputError, match=r"line 3: 'n' is 7, which is outside its range"):
        read("a,0,1\na,7,0\n")
    with pytest.raises(InputError, match=r"action 0 to state \(time=1, n=1\) has probability zero"):
        read("a,0,0\na,1,0\n")
    with pytest.raises(InputError, match="line 5: the episode is longer than the horizon of 3"):
        read("a,0,0\n" * 4)


def test_a_table_of_decisions_gives_the_starting_states_only_if_those_are_clear():
    table = pd.DataFrame({"episode": [0, 0, 1], "time": [5, 6, 5], "n": [0, 1, 0], "action": 1})
    for clear in (table, table.drop(columns="time")):
        assert counter(initial=clear).states.equals(counter().states)
    with pytest.raises(InputError, match="episodes start at different times"):
        counter(initial=table.assign(time=[5, 6, 6]))
    with pytest.raises(InputError, match="unclear which rows are starting states"):
        counter(initial=table.rename(columns={"episode": "id", "time": "age"}))
    with pytest.raises(InputError, match=r"no value for \['n'\]"):
        counter(initial={})


@pytest.mark.parametrize("values", [[False, True], range(2)], ids=str)
def test_a_binary_variable_is_read_from_words(tmp_path, values):
    mdp = MDP.from_function(lambda x, action: {"on": action}, {"on": values}, [0, 1])
    (tmp_path / "d.csv").write_text("episode,on,action\n0,False,1\n0,True,0\n")
    assert Demonstrations.from_table(tmp_path / "d.csv", mdp).to_frame()["on"].tolist() == [0, 1]


def test_a_world_past_the_memory_limit_is_refused_before_it_is_built(monkeypatch):
    with pytest.raises(InputError, match=r"1,000,000,000,000 states.*initial="):
        MDP.from_function(pytest.fail, dict.fromkeys("abc", range(10**4)), ["go"])
    monkeypatch.setenv("IRLNX_MEMORY_GB", "0.02")
    with pytest.raises(InputError, match=r"at least .* shorter horizon"):
        MDP.from_function(
            lambda x, a: {"n": 2 * x["n"] + a},
            {"n": range(2**40)},
            [0, 1],
            initial={"n": 0},
            horizon=40,
        )


BIAS, GAMMA = 0.6, 0.9


@pytest.mark.parametrize("stance", ["sophisticated", "naive"])
def test_eating_a_cake(x64, stance):
    rho = 0.5
    shares = np.linspace(0, 1, 201)
    cake = MDP.from_function(
        lambda x, share: {"wealth": x["wealth"] * (1 - share)},
        {"wealth": Grid(np.linspace(0, 1, 201) ** 2)},
        shares,
        initial={"wealth": 1.0},
        horizon=3,
    )
    model = Linear.from_function(
        lambda x, s: {"u": (s * x["wealth"]) ** (1 - rho) / (1 - rho)}, cake
    )
    agent = Agent(discounts.QuasiHyperbolic(BIAS, GAMMA), stance)
    best = shares[np.argmax(irlnx.q_values(cake, model({"u": 1.0}), agent), 1)]
    eaten = pd.Series(best, cake.states)

    def second(bias):
        return 1 / (1 + (bias * GAMMA) ** (1 / rho))

    m = second(BIAS if stance == "sophisticated" else 1)
    later = m ** (1 - rho) + GAMMA * (1 - m) ** (1 - rho)
    assert eaten[0, 1.0] == pytest.approx(1 / (1 + (BIAS * GAMMA * later) ** (1 / rho)), abs=0.003)
    assert eaten[1, 0.25] == pytest.approx(second(BIAS), abs=0.003)


POINTS = np.array([0.0, 1.0, 2.5, 4.0])
SHARES = [0.25, 0.5, 1.0]


def saving():
    def step(x, share):
        return {"wealth": np.minimum((1 - share) * x["wealth"] + x["wage"], 4)}

    def features(x, share):
        return {"utility": np.sqrt(share * x["wealth"])}

    variables = {"wealth": Grid(POINTS), "wage": Markov([0.5, 1.2], [0.4, 0.6])}
    mdp = MDP.from_function(step, variables, SHARES, horizon=2)
    return mdp, Linear.from_function(features, mdp)


@pytest.mark.parametrize("most_listed", [10**6, 0])
def test_a_decision_between_grid_points_gets_one_exact_backup(monkeypatch, tmp_path, most_listed):
    monkeypatch.setattr(building, "MOST_LISTED", most_listed)
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"episode": range(60), "wealth": rng.uniform(0, 4, 60).round(1)})
    table = table.assign(wage=rng.choice([0.5, 1.2], 60), action=rng.choice(SHARES, 60))
    mdp, model = saving()
    parts = [Demonstrations.from_table(x, mdp) for x in (table[:25], table[25:])]
    demos = Demonstrations.concatenate(parts)
    np.testing.assert_allclose(demos.to_frame()["wealth"], table["wealth"])
    result = irlnx.fit(mdp, demos, model, Agent(discounts.Exponential(0.9)))

    weight = result.params["utility"]
    last = (weight * np.sqrt(np.outer(POINTS, SHARES))).max(1)
    wealth, wage = (table[[x]].to_numpy() for x in ("wealth", "wage"))
    q = weight * np.sqrt(wealth * SHARES)
    q += 0.9 * np.interp((1 - np.array(SHARES)) * wealth + wage, POINTS, last)
    chances = (np.exp(q) / np.exp(q).sum(1, keepdims=True))[table[["action"]].to_numpy() == SHARES]
    assert result.log_likelihood == pytest.approx(np.log(chances).sum())
    irlnx.save(tmp_path / "fit.irlnx", result)
    loaded = irlnx.load(tmp_path / "fit.irlnx", own=saving())
    np.testing.assert_allclose(loaded.predict()["probability"], chances)
    assert len(loaded.what_if()) == 2 * 4 * 2 * 3
    assert irlnx.plots.choices(result).collections


def test_a_reward_that_is_known_only_at_the_points_is_interpolated(x64):
    mdp, _ = saving()
    linear = Linear.from_function(lambda x, share: {"spent": share * x["wealth"]}, mdp)
    table = pd.DataFrame({"episode": [0, 1], "wealth": [0.3, 3.1], "wage": 0.5, "action": 0.5})
    demos = Demonstrations.from_table(table, mdp)
    agent = Agent(discounts.Hyperbolic(1.0), "resolute", backup="soft")
    exact = irlnx.Problem(mdp, demos, linear, agent).log_likelihood({"spent": 0.7})
    as_array = irlnx.Problem(mdp, demos, Linear(linear.features, ["spent"]), agent)
    assert as_array.log_likelihood({"spent": 0.7}) == pytest.approx(exact)
    assert irlnx.log_likelihood(mdp, linear({"spent": 0.7}), agent, demos) == pytest.approx(exact)


def test_careers(data):
    men = irlnx.datasets.careers(folder=data)
    assert (men.mdp.n_states, men.demos.n_decisions) == (11_859, 12_359)
    agent = Agent(discounts.Exponential(0.9), backup="soft")
    result = irlnx.fit(men.mdp, men.demos, Linear(men.features, men.names), agent, covariance=None)
    assert result.log_likelihood == pytest.approx(-12166.431, abs=1e-3)
    assert result.params["returning"] == pytest.approx(-2.5361, abs=1e-4)
    by_age = result.what_if().groupby(["time", "action"])["visits"].sum().unstack()
    seen = pd.crosstab(men.table["time"], men.table["action"], normalize="index")
    assert abs(by_age - seen).max(axis=None) < 0.12

    longer = men.mdp.with_horizon(25)
    model = Linear.from_function(men._functions.features, longer)
    demos = Demonstrations.from_table(men.table, longer)
    with jax.enable_x64():
        found = irlnx.log_likelihood(longer, model(result.params), agent, demos)
    assert float(found) == pytest.approx(-15426.489, abs=0.05)
    assert longer.n_states == 345_871
