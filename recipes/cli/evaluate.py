"""The `lfmmi-eval` command."""

from omegaconf import DictConfig

from .app import define_command, exit_on_user_error, is_multirun, use_job_directory

# torch takes seconds to import, which --help should not wait for.
lazy from ..evaluation.run import run_evaluation


@define_command("eval")
def main(config: DictConfig) -> float | None:
    """Call `run_evaluation` with the command-line options."""
    with exit_on_user_error(config):
        if is_multirun():
            use_job_directory(config)
        return run_evaluation(config)


if __name__ == "__main__":
    main()
