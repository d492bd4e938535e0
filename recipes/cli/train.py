"""The `lfmmi-train` command."""

from omegaconf import DictConfig

from lfmmi_plugin.utils.validation import LFMMIError

from .app import define_command, exit_on_user_error, is_multirun, use_job_directory

# torch takes seconds to import, which --help should not wait for.
lazy from ..training.run import run_training


@define_command("train")
def main(config: DictConfig) -> float:
    """Call `run_training` with the command-line options."""
    with exit_on_user_error(config):
        if is_multirun():
            if config.trainer.devices != 1:
                raise LFMMIError(
                    "a sweep requires trainer.devices=1, because Lightning would restart it on "
                    f"each device. Got trainer.devices={config.trainer.devices}."
                )
            config.data.cache = str(config.data.cache)  # Resolved now, so that the jobs share it.
            use_job_directory(config)
        return run_training(config)


if __name__ == "__main__":
    main()
