"""What a run learns, and how. Start reading at `dinov2.py`, and see `base.py` for what a method must offer."""

from dinov2_win.config import Config
from dinov2_win.errors import UserError
from dinov2_win.methods.base import Context, Method
from dinov2_win.methods.dinov2 import DINOv2
from dinov2_win.methods.distillation import Distillation
from dinov2_win.methods.gram import AnchoredDINOv2
from dinov2_win.methods.supervised import Supervised

# By the values of `train.method`.
METHODS: dict[str, type[Method]] = {
    "dinov2": DINOv2,
    "gram": AnchoredDINOv2,  # which `dinov2` becomes with gram.loss_weight
    "supervised": Supervised,
    "distillation": Distillation,  # type: ignore[type-abstract]  # It builds others.
}


def method_class(config: Config) -> type[Method]:
    """Return the method that a config asks for."""
    if config.method_name not in METHODS:
        raise UserError(f"train.method is {config.method_name}. It must be auto or one of: {', '.join(METHODS)}.")
    return METHODS[config.method_name]


def build_method(context: Context) -> Method:
    """Return that method, with its networks on the meta device."""
    return method_class(context.config).build(context)
