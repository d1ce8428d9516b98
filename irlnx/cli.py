"""The `irlnx` command. It imports JAX only once there is work to do."""

import io
import re
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from irlnx._version import __version__
from irlnx.errors import ConvergenceError, InputError

_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '(?P<program>.+?)'")

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    """Print the version and exit, if `--version` was given."""
    if asked:
        typer.echo(f"irlnx {__version__}")
        raise typer.Exit


def _keep_compiled_code() -> None:
    """Turn on JAX's on-disk cache of compiled programs, for all of them however small.

    It goes in the user's cache folder, unless JAX has been given a folder already.
    """
    import jax
    import platformdirs

    if not jax.config.values["jax_compilation_cache_dir"]:
        folder = platformdirs.user_cache_path("irlnx") / "compiled"
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError:
            return
        jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    """Print a warning to stderr in one line, in place of `warnings.showwarning`.

    If it is about an unreadable entry in JAX's compilation cache, that entry is deleted instead.
    The warning is then printed only if the deletion fails.
    """
    unreadable = _UNREADABLE.match(str(message))
    if not (unreadable and _forget_compiled_code(unreadable["program"])):
        typer.echo(f"Warning: {message}", err=True)


def _forget_compiled_code(program: str) -> bool:
    """Delete a program's entries from JAX's persistent cache, and return whether that succeeded.

    JAX never replaces an entry, even one that it cannot read. It writes the missing one as soon as
    it has compiled the program again.
    """
    import jax

    folder = Path(jax.config.values["jax_compilation_cache_dir"])
    try:
        for entry in folder.iterdir():
            if entry.name.startswith(f"{program}-"):
                entry.unlink(missing_ok=True)
    except OSError:
        return False
    return True


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Fit rewards and discounts to observed decisions."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack the letters of a label.
        sys.stdout.reconfigure(errors="backslashreplace")


@app.command()
def kernels() -> None:
    """Say whether solves run on the compiled CPU kernels or on JAX's, and why."""
    from irlnx.kernels.native import library

    name, detail = library.kernels()
    typer.echo(f"Kernels: {name}. {detail}")


@app.command()
def run(
    config: Annotated[
        str, typer.Argument(help="A TOML file, or a shipped one such as quickstart.")
    ],
    out: Annotated[Path, typer.Option(help="The folder for the results.")],
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a key, as in agent.beta=2."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace what irlnx wrote in the folder before.")
    ] = False,
) -> None:
    """Do what a config describes, and write result.json, tables and plots.

    A sweep or a training run that was stopped goes on from where it was.
    The exit status is 1 if a fit did not converge, and 2 for bad input.
    """
    from irlnx.experiments import runner

    _keep_compiled_code()
    try:
        with warnings.catch_warnings(action="default", category=UserWarning):
            warnings.showwarning = _show_warning
            results = runner.run(config, out, overrides or (), overwrite=overwrite)
    except (InputError, OSError, ConvergenceError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1 if isinstance(error, ConvergenceError) else 2) from None
    typer.echo(f"{(out / 'summary.txt').read_text('utf-8')}\nResults are in {out}")
    fits = results.values() if isinstance(results, dict) else results.itertuples()
    if not all(getattr(fit, "converged", True) for fit in fits):
        raise typer.Exit(1)
