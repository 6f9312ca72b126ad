"""Distillation: a student learns from a frozen model, and its moving average, which makes no targets, is the result.

A teacher with heads gives DINOv2's own targets (Oquab et al., 2023, section 5). One without, such as a released
backbone, has its tokens regressed, as in Proteus (Zhang et al., 2024).
"""

from dinov2_win.config import Config
from dinov2_win.methods.base import Context, Method
from dinov2_win.methods.distillation.methods import DINODistillation, FeatureDistillation
from dinov2_win.methods.distillation.start import start_distilling
from dinov2_win.methods.start import Start


class Distillation(Method):
    """Chooses the way that suits the frozen model."""

    @classmethod
    def start(cls, config: Config, cli_keys: frozenset[str]) -> Start:
        return start_distilling(config, cli_keys)

    @classmethod
    def build(cls, context: Context) -> Method:
        return DINODistillation(context) if context.record["heads"] else FeatureDistillation(context)
