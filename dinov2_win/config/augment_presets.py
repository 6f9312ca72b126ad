"""What each `augment.preset` stands for. A run stores the values that it began with, so a release may change these.

The exception is `natural`, which runs that are older than these settings resume with.
"""

_NATURAL = {
    "horizontal_flip": 0.5,
    "vertical_flip": 0.0,
    "quarter_turns": 0.0,
    "color_jitter": 0.8,
    "brightness": 0.4,
    "contrast": 0.4,
    "saturation": 0.2,
    "hue": 0.1,
    "grayscale": 0.2,
    "blur": 1.0,
    "solarize": 0.2,
    "stain_jitter": 0.0,
    "stain_scale": 0.05,
    "stain_shift": 0.05,
}

# A network learns to ignore whatever is augmented. In these domains up and down mean nothing, but color does.
_ANY_WAY_UP = {"vertical_flip": 0.5, "quarter_turns": 0.75}
_TRUE_COLORS = {"brightness": 0.15, "contrast": 0.15, "saturation": 0.1, "hue": 0.02, "grayscale": 0.0, "solarize": 0.0}

AUGMENT_PRESETS: dict[str, dict[str, float]] = {
    "natural": _NATURAL,
    "overhead": _NATURAL | _ANY_WAY_UP | _TRUE_COLORS | {"blur": 0.0},
    "microscopy": _NATURAL | _ANY_WAY_UP | _TRUE_COLORS | {"hue": 0.0, "blur": 0.5, "stain_jitter": 0.5},
    # Left and right matter in a body, and exposure varies from one machine to the next.
    "xray": _NATURAL | {"horizontal_flip": 0.0, "saturation": 0.0, "hue": 0.0, "blur": 0.2, "solarize": 0.0},
    # Lighting varies, and a defect may be a fine scratch.
    "industrial": _NATURAL | _ANY_WAY_UP | _TRUE_COLORS | {"brightness": 0.3, "contrast": 0.3, "blur": 0.0},
}
