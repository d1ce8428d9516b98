"""Run the benchmarks on JAX's default device, print a Markdown table, and save JSON and a plot."""

from benchmarks import (
    aggregators,
    ambiguity,
    bandwidth,
    buses,
    composition,
    data,
    first_calls,
    kernels,
    likelihoods,
    modes,
    people,
    picture,
    preferences,
    risk,
    routes,
    scale,
    variables,
)
from benchmarks.harness import command, noting_absence
from benchmarks.report import Report, machine

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        kernels.soft_likelihood,
        kernels.naive_q,
        likelihoods.likelihoods,
        likelihoods.batched_likelihoods,
        likelihoods.no_horizon,
        kernels.gradient,
        kernels.vmapped,
        kernels.skewed,
        kernels.dense,
        scale.horizons,
        scale.depths,
        scale.million,
        scale.endless,
        scale.patient,
        scale.second_run,
        first_calls.first_calls,
        first_calls.many_worlds,
        buses.bus_fit,
        routes.route_choice,
        variables.careers,
        variables.long_careers,
        variables.shocks,
        variables.life_cycle,
        preferences.linear_pairs,
        preferences.neural_pairs,
        modes.forward_algorithm,
        modes.decisions,
        ambiguity.shaping,
        ambiguity.projection,
        ambiguity.sweep,
        risk.risk,
        aggregators.statistics,
        aggregators.exact_max,
        data.subjects,
        people.each_subject,
        people.mixed_logit,
        composition.own_model,
        composition.shared_worlds,
        data.large_data,
        data.wide_file,
        bandwidth.bandwidth,
    )
}


def main() -> None:
    names, out = command("benchmarks", __doc__, BENCHMARKS)
    report = Report(out / "benchmarks.json")
    for name in names:
        with noting_absence():
            for row in BENCHMARKS[name]():
                report.add(row)
        report.save()
    picture.draw(report.rows, f"irlnx on {machine()['device']}", out / "benchmarks.png")


if __name__ == "__main__":
    main()
