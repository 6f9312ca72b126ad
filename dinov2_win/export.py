"""Write a backbone for the original's code (hub), timm, transformers or ONNX, with an example that loads it."""

import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dinov2_win.cli.parsing import Parser, command, positive, read_given, whole
from dinov2_win.config import Config
from dinov2_win.errors import UserError
from dinov2_win.system import extras, files
from dinov2_win.weights.locate import locate_weights

log = logging.getLogger("dinov2_win.export")  # Under `python -m`, `__name__` would be "__main__".


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """One export: the weights, their new layout and where to write them."""

    weights: str
    layout: str  # "hub", "timm", "hf" or "onnx"
    output_dir: str
    overwrite: bool = False
    block_chunks: int = 0  # for "hub"
    config: Config = field(default_factory=Config)
    arch_overrides: Mapping[str, Any] = field(default_factory=dict)  # for weights that do not describe themselves


@command
def main(argv: list[str]) -> None:
    """Run the command line `argv`."""
    args = build_parser().parse_intermixed_args(argv)
    given = read_given(args, {"evaluation.image_size": args.image_size})
    options = ExportOptions(
        weights=args.weights,
        layout=args.format,
        output_dir=args.output_dir,
        overwrite=args.overwrite,
        block_chunks=args.block_chunks,
        config=given.config,
        arch_overrides=given.arch_overrides,
    )
    export(options)


def export(options: ExportOptions) -> None:
    """Check the input, and write the export. It needs no card, so it runs in this process."""
    if options.layout == "onnx":
        extras.require("ONNX", "onnx", "onnxscript", "onnxruntime")
    if options.block_chunks and options.layout != "hub":
        raise UserError("--block-chunks is for the original's code, and needs --format hub.")
    source = locate_weights(options.weights)
    folder = files.writable_folder(options.output_dir)

    # These import torch, which takes seconds, so they come after the quick checks.
    from dinov2_win.evaluation.setup import load_for_eval
    from dinov2_win.weights import writing

    if source == folder / writing.weights_file(options.layout):
        raise UserError(f"The export would overwrite its own source, {source}. Choose another --output-dir.")
    backbone = load_for_eval(options.weights, options.config, options.arch_overrides)
    # The original resizes positions as we do, so it gets them whole. ONNX takes the one size that is scored at.
    usual_sizes = {"hub": backbone.arch.image_size, "onnx": backbone.preprocessing.image_size}
    image_size = options.config.evaluation.image_size or usual_sizes.get(options.layout, backbone.trained_size)
    writing.export(backbone.resized(image_size), options.layout, folder, options.overwrite, options.block_chunks)
    log.info("Exported for %d-pixel images. To load it, see %s.", image_size, folder / writing.EXAMPLE_FILE)


def build_parser() -> Parser:
    """Describe the command line."""
    parser = Parser("export", __doc__)
    parser.add_weights()
    parser.add_argument(
        "--format",
        required=True,
        choices=("hub", "timm", "hf", "onnx"),
        help="the library that will load it: the original's code (hub), timm, Hugging Face transformers (hf), or onnx",
    )
    parser.add_argument("--output-dir", "--output_dir", required=True, metavar="DIR", help="the folder to write to")
    parser.add_argument(
        "--image-size",
        type=positive,
        metavar="N",
        help="the side, in pixels, of the images that you will give it (default: the size that it was trained at)",
    )
    parser.add_argument(
        "--block-chunks",
        type=whole,
        default=0,
        metavar="N",
        help="for hub: name the blocks as the original does with student.block_chunks=N",
    )
    parser.add_argument("--overwrite", action="store_true", help="also replace files that are not this model's export")
    parser.add_settings("a config of the original, for weights that do not describe themselves")
    return parser


if __name__ == "__main__":
    sys.exit(main())
