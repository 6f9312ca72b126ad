"""What all requests share: their options as data, their settings, and how they end."""

import dataclasses
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from dinov2_win.commands.startup import INTERRUPTED
from dinov2_win.config import build_config, find_config, parse_overrides, read_settings
from dinov2_win.config.flags import REQUIRED, Flag, Form, flag, flags_of, whole_number
from dinov2_win.config.inheritance import Given
from dinov2_win.config.loading import Setting, Settings, preset_name, with_divisible_batch
from dinov2_win.config.schema import MAX_BATCH_SIZE, WEIGHTS_KEYS
from dinov2_win.errors import RunError
from dinov2_win.storage.downloads import concealed
from dinov2_win.storage.run_folder import is_written_by_a_run
from dinov2_win.system import explanations, files, interrupts, logs, processes
from dinov2_win.system.events import Failed, Finished

WEIGHTS = "WEIGHTS"  # what the help calls the value of any option that names weights


@dataclass(frozen=True, kw_only=True)
class Request(ABC):
    """What a user asks of a command. Its docstring is the command's help, and its `flag` fields are the options."""

    name: ClassVar[str]

    @abstractmethod
    def run(self) -> Finished:
        """Check the input, and do the work."""

    def start(self) -> Finished:
        """Run the request, without the secrets in any URL of weights."""
        names = [name for name, own in self.flags().items() if own.metavar == WEIGHTS and getattr(self, name)]
        return dataclasses.replace(self, **{name: concealed(getattr(self, name)) for name in names}).run()

    @classmethod
    def flags(cls) -> Mapping[str, Flag]:
        """Return the options, by name."""
        return flags_of(cls)

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Return the request with these options, which have been parsed."""
        return cls(**values)

    def values(self) -> dict[str, Any]:
        """Undo `of`. Options that have their defaults are left out."""
        flags = flags_of(type(self))
        return {name: getattr(self, name) for name, own in flags.items() if getattr(self, name) != own.default}


@dataclass(frozen=True, kw_only=True)
class Configured(Request):
    """A request that has settings."""

    config: str | None = flag(None, "a preset, or a YAML file", "--config", "--config-file", metavar="NAME|PATH")
    overrides: Sequence[str] = flag(
        (), "settings that override the config's, such as train.seed=1", form=Form.WORDS, metavar="key=value"
    )
    opts: Sequence[str] = flag((), "", form=Form.LIST)  # The original takes its overrides so.

    def layers(self) -> tuple[Settings, Settings]:
        """Return the config file's settings, and those of the overrides and the flags."""
        values = self.values()
        flags = {own.setting: values[name] for name, own in self.flags().items() if own.setting and name in values}
        from_file = read_settings(find_config(self.config)) if self.config else {}
        from_overrides = parse_overrides([*self.overrides, *self.opts])
        if self.config and preset_name(self.config):
            from_file = with_divisible_batch(from_file, typed=from_overrides)
        typed = from_overrides | {key: Setting(value, "The command line") for key, value in flags.items()}
        return _with_urls_concealed(from_file), _with_urls_concealed(typed)

    def given(self) -> Given:
        """Return the settings of a command that trains nothing."""
        from_file, typed = self.layers()
        if self.config and is_written_by_a_run(find_config(self.config)):
            from_file.pop("train.precision", None)  # It was resolved for training, and perhaps on other devices.
        return Given(build_config(from_file, typed), frozenset(from_file | typed))


def _with_urls_concealed(settings: Settings) -> Settings:
    names = {key: own for key, own in settings.items() if key in WEIGHTS_KEYS and isinstance(own.value, str)}
    return settings | {key: own._replace(value=concealed(own.value)) for key, own in names.items()}


def weights_flag(default: Any = REQUIRED) -> Any:
    """Return the option `--weights`."""
    about = "the model to use: a run folder, a checkpoint, a weights file, or a model name such as dinov2_vits14"
    return flag(default, about, "--weights", "--pretrained-weights", metavar=WEIGHTS)


def output_dir_flag(default: Any, help: str, setting: str = "") -> Any:
    """Return the option `--output-dir`."""
    return flag(default, help, "--output-dir", "--output_dir", metavar="DIR", setting=setting)


def image_size_flag(usual: str = "the size stored with the weights") -> Any:
    """Return the option `--image-size`."""
    about = f"the side, in pixels, of the images that the model sees (default: {usual})"
    return flag(None, about, parse=whole_number(), metavar="N", setting="evaluation.image_size")


def batch_size_flag(more_help: str = "") -> Any:
    """Return the option `--batch-size`."""
    about = f"images at a time on each card (default: 64){more_help}"
    return flag(None, about, parse=whole_number(1, MAX_BATCH_SIZE), metavar="N")


def run_guarded(work: Callable[[], Finished]) -> Finished | Failed:
    """Do a command's work, and return how it has ended. Only an error that nobody has foreseen is raised."""
    logs.start_logging()
    processes.prepare_for_torch()
    try:
        with interrupts.raising_keyboard_interrupt():
            return work()
    except RunError as error:
        return Failed(files.plain(error), error.exit_code)
    except KeyboardInterrupt:
        return Failed("Stopped.", INTERRUPTED)
    except Exception as error:
        text = traceback.format_exc()
        if not explanations.is_failed_torch_import(text):
            raise
        return Failed(f"{error}\n{explanations.explain_error(text)}", RunError.exit_code)
