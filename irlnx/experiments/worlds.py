"""Building the world that a config's `[world]` describes, with any machine's memory."""

import dataclasses
from pathlib import Path
from typing import Any, Self

from irlnx import datasets, envs, machines
from irlnx.datasets.payments import read_choices
from irlnx.errors import InputError, check_choice
from irlnx.experiments import catalogue, schema
from irlnx.experiments.functions import from_file
from irlnx.experiments.signatures import call, parameters_of
from irlnx.worlds import MDP, SampledWorld, estimate_world


@dataclasses.dataclass(frozen=True)
class BuiltWorld:
    """The world that a config describes, both alone and joined with any automaton for memory.

    Attributes:
        source: What the library returned for `[world]`: an `MDP`, a `SampledWorld`, or a `Task`,
            `Dataset` or `EstimatedWorld`, which bring features, a reward or decisions along.
        base: The world without memory, to whose states the config's files refer.
        product: The product of `base` with the machine, or None if there is no machine.
    """

    source: Any
    base: Any
    product: machines.Product | None

    @classmethod
    def of(cls, key: str, section: schema.WorldSection, source: Any, base: Any) -> Self:
        """Return the world `base`, with its product with the automaton `section.machine` if given.

        `source` is the task or data set that `base` came from, and is stored as it is. `key` names
        the config's table `section` in error messages.
        """
        if section.machine is None:
            return cls(source, base, None)
        if isinstance(base, SampledWorld):
            raise InputError(f"{key}.machine needs a tabular world. Drop it, or the observations.")
        machine = _build_machine(f"{key}.machine", section.machine)
        return cls(source, base, machines.product(base, machine, **section.machine.keywords()))

    @property
    def mdp(self) -> Any:
        """The world in which agents plan: `base`, with any automaton's state added."""
        return self.base if self.product is None else self.product.mdp

    def lift(self, given: Any) -> Any:
        """Convert decisions, features or a reward for `base` to the world with memory, `mdp`.

        Each of its states pairs one of `base` with one of the automaton. If the world has no
        automaton, `given` is returned unchanged.
        """
        return given if self.product is None else self.product.lift(given)


def build_world(
    key: str, section: schema.WorldSection, data: schema.Data | None = None
) -> BuiltWorld:
    """Build or read the world of the table `section`, which is at `key` in the config.

    A world that is estimated, or known by samples, is read from the decisions in `data`.
    """
    source = _source(key, section, data)
    base = source if isinstance(source, MDP | SampledWorld) else source.mdp
    return BuiltWorld.of(key, section, source, changed(key, section, base))


def changed(key: str, section: schema.WorldSection, base: Any) -> Any:
    """Return the world `base` with the time, the goal and the belief that `section` gives it."""
    if not section.timed and section.goal is None and section.believed is None:
        return base
    base._check_tabular(f"Each of {key}.timed, goal and believed")
    believed: Any = section.believed
    if isinstance(believed, Path):
        believed = changed(key, section.model_copy(update={"believed": None}), like(base, believed))
    if section.timed:
        base = base.with_time()
    if section.goal is not None:
        base = base.with_goal(section.goal)
    return base.with_belief(believed)


def like(mdp: MDP, transitions: Path) -> MDP:
    """Read a file of transitions as a world with the labels, starts, ends and horizon of `mdp`."""
    if mdp._states.has_variables:
        raise InputError(
            f"{transitions} cannot stand in for the transitions of a world with variables or time. "
            "Make the difference an unknown of the world's functions."
        )
    return MDP.from_table(
        transitions,
        terminal=mdp.terminal,
        initial=mdp.initial,
        horizon=mdp.horizon,
        states=mdp.states,
        actions=mdp.actions,
    )


def check_gymnasium_id(key: str, name: Any) -> None:
    """Raise InputError if `name` is an id like `module:Env-v0`, which imports that module."""
    if isinstance(name, str) and ":" in name:
        raise InputError(
            f"{key} is {name!r}, which would import a module, and a config imports none. Import "
            "the module in Python, and then call irlnx.experiments.run with the id alone."
        )


def _source(key: str, section: schema.WorldSection, data: schema.Data | None) -> Any:
    """Read, build or estimate the world that a config's table describes, before any machine.

    The result is an `MDP` or a `SampledWorld`, or else a task, data set or estimate whose `mdp` is
    the world. `data` names the decisions to estimate from, and `key` names `section` in errors.
    """
    arguments = section.arguments

    def called(function: Any, *leading: Any) -> Any:
        """Call `function` on `leading` and the world table's other keys, once they are checked."""
        return call(key, function, arguments, *leading, siblings=schema.WorldSection.model_fields)

    if section.transitions is not None:
        return called(MDP.from_table, section.transitions)
    if section.functions is not None:
        return from_file(key, section.functions, arguments, schema.WorldSection.model_fields)
    if section.choices is not None:
        return called(read_choices, section.choices)
    if section.name is not None:
        check_choice(f"{key}.name", section.name, catalogue.WORLDS)
        if catalogue.WORLDS[section.name] is envs.from_gymnasium:
            check_gymnasium_id(f"{key}.env", arguments.get("env"))
        has_own = catalogue.WORLDS[section.name] is datasets.careers  # Its states depend on it.
        horizon = None if has_own else arguments.pop("horizon", None)
        built = called(catalogue.WORLDS[section.name])
        if horizon is None:
            return built
        return dataclasses.replace(built, mdp=built.mdp.with_horizon(horizon))
    if data is None:
        given = "estimate" if section.estimate else "observations"
        raise InputError(f"{key}.{given} is for a fit, with [data] to estimate the world from.")
    if data.action is False and section.estimate:
        raise InputError(
            "The dynamics are learnt from actions, so they cannot be hidden. Name them."
        )
    arguments = data.keywords() | arguments
    if section.estimate:
        arguments.pop("allow_impossible", None)  # Every step that was seen is possible there.
        return called(estimate_world, data.decisions)
    if unused := data.keywords().keys() - parameters_of(SampledWorld.from_table):
        raise InputError(f"With {key}.observations, data.{min(unused)} means nothing. Drop it.")
    if data.action is False:
        arguments["action"] = None
    return called(SampledWorld.from_table, data.decisions, section.observations)


def _build_machine(key: str, section: schema.MachineCall) -> machines.Machine:
    """Build the finite automaton, such as a reward machine, that a config's table names.

    A kind that is read from a file takes its path from the key `transitions`. `key` names the table
    in error messages.
    """
    check_choice(f"{key}.name", section.name, catalogue.MACHINES)
    kind = catalogue.MACHINES[section.name]
    arguments = section.arguments
    if not hasattr(kind, "from_table"):
        return call(key, kind, arguments, siblings=schema.MachineCall.model_fields)
    if "transitions" not in arguments:
        raise InputError(f"The config needs the key '{key}.transitions', a file of its moves.")
    source = arguments.pop("transitions")
    return call(key, kind.from_table, arguments, source, siblings=schema.MachineCall.model_fields)
