"""Write a backbone for the original's code (hub), timm or Hugging Face transformers, with an example that loads it."""

import logging
import sys

from dinov2_win.cli.parsing import Parser, command, config_and_arch_overrides, positive
from dinov2_win.errors import UserError
from dinov2_win.system import files
from dinov2_win.weights.locate import locate_weights

log = logging.getLogger("dinov2_win.export")


def build_parser() -> Parser:
    parser = Parser("export", __doc__)
    parser.add_weights()
    parser.add_argument("--format", required=True, choices=("hub", "timm", "hf"))
    parser.add_argument("--output-dir", "--output_dir", required=True, metavar="DIR")
    parser.add_argument("--image-size", type=positive, metavar="N", help="default: the size that it was trained at")
    parser.add_argument("--overwrite", action="store_true", help="replace files that are not this model's export")
    parser.add_settings("a config of the original, for weights that do not describe themselves")
    return parser


@command
def main(argv: list[str]) -> None:
    args = build_parser().parse_intermixed_args(argv)
    config, arch_overrides = config_and_arch_overrides(args, {"evaluation.image_size": args.image_size})
    source, folder = locate_weights(args.weights), files.writable_folder(args.output_dir)

    from dinov2_win.evaluation.setup import load_for_eval
    from dinov2_win.weights.writing import export, weights_file

    if source == folder / weights_file(args.format):
        raise UserError(f"The export would overwrite its own source, {source}. Choose another --output-dir.")
    backbone = load_for_eval(args.weights, config, arch_overrides)
    backbone = backbone.resized(config.evaluation.image_size or backbone.arch.image_size)
    export(backbone, args.format, folder, str(source), args.overwrite)
    log.info("Exported for %d-pixel images. To load it, see %s.", backbone.arch.image_size, folder / "example.py")


if __name__ == "__main__":
    sys.exit(main())
