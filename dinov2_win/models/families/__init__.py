"""The families of released models. None of their modules imports torch before it is asked for a model."""

from dinov2_win.errors import UserError
from dinov2_win.models.families.base import Family
from dinov2_win.models.families.dinov2 import DINOv2Family
from dinov2_win.models.families.dinov3 import DINOv3Family

# A file that does not describe itself belongs to the last of these that recognizes it.
FAMILIES: dict[str, Family] = {
    "dinov2": DINOv2Family(),
    "dinov3": DINOv3Family(),
}


def family_named(name: str) -> Family:
    """Return the family that an architecture names."""
    if name not in FAMILIES:
        raise UserError(f"These weights are of the family {name}, which this release lacks. Upgrade dinov2_win.")
    return FAMILIES[name]
