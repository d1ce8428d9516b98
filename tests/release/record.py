"""Write a release's interface and files into a new folder."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import irlnx
from tests.release import interface, jobs


def record(folder):
    folder.mkdir(parents=True)
    results = jobs.fitted()
    fit = results["fit"]
    results["posterior"] = irlnx.posterior(
        0, fit.mdp, fit.demos, fit.model, fit.agent, varying="tea", draws=20, warmup=50, chains=2
    )
    irlnx.save(folder / "results.irlnx", results)
    studies = jobs.studies()
    irlnx.save(folder / "studies.irlnx", studies)
    for name, result in (results | studies).items():
        table = (result[0] if isinstance(result, list) else result).table
        table.to_csv(folder / f"{name}.csv")
    for learner in ("q_learning", "ppo", "td3"):
        jobs.train(learner, folder / f"{learner}.irlnx", 32).curve.to_csv(folder / f"{learner}.csv")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for config in jobs.CONFIGS:
            jobs.run_config(config, scratch)
        outputs = {config: interface.outputs(scratch / config) for config in jobs.CONFIGS}
        # The sweep as it was when half of its batches were done, and the table that it ends with.
        (folder / "sweep/cells").mkdir(parents=True)
        batches = sorted(scratch.glob("sweep/cells/*.json"))
        for path in (scratch / "sweep/sweep.json", *batches[: len(batches) // 2]):
            shutil.copy(path, folder / path.relative_to(scratch))
        shutil.copy(scratch / "sweep/cells.csv", folder / "sweep.csv")
    shipped = sorted(path.stem for path in Path(irlnx.__file__).parents[1].glob("configs/*.toml"))
    promised = {
        "names": interface.names(),
        "config keys": interface.config_keys(),
        "config names": interface.config_names(),
        "shipped configs": shipped,
        "flags": interface.flags(),
        "outputs": outputs,
        "columns": interface.columns(results),
    }
    (folder / "interface.json").write_text(_by_lines(promised) + "\n")


def _by_lines(promised):
    """JSON with a line for each name."""

    def section(value):
        if not isinstance(value, dict):
            return json.dumps(value)
        lines = (f"  {json.dumps(key)}: {json.dumps(x)}" for key, x in value.items())
        return "{\n" + ",\n".join(lines) + "\n}"

    return "{\n" + ",\n".join(f'"{key}": {section(x)}' for key, x in promised.items()) + "\n}"


if __name__ == "__main__":
    record(Path(sys.argv[1]))
