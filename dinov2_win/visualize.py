"""Draw a backbone's patch features (pca) or attention, or the crops and masks that training sees."""

import os
import sys
from typing import Any

from dinov2_win.cli.parsing import Parser, command, config_and_arch_overrides, positive
from dinov2_win.distributed.placement import Connection
from dinov2_win.launch.launcher import Launch, launch
from dinov2_win.system import files
from dinov2_win.weights.locate import locate_weights


def build_parser() -> Parser:
    parser = Parser("visualize", __doc__)
    add = parser.add_argument
    add("kind", choices=("pca", "attention", "crops"))
    parser.add_weights(required=False)
    add("--data", metavar="FILE|DIR|SPEC", help="an image or a folder (for crops, default: the config's)")
    add("--output", metavar="FILE", help="a .png or .jpg file (default: <kind>.png)")
    add("--output-dir", default="", metavar="DIR", help="where to put it")
    add("--count", type=positive, default=6, metavar="N", help="images to take from a folder (default: 6)")
    add("--image-size", type=positive, metavar="N", help="default: twice the size stored with the weights")
    add("--device", choices=("auto", "cuda", "cpu"), default="auto")
    parser.add_settings("for crops: the training config (default: vits14)")
    return parser


@command
def main(argv: list[str]) -> None:
    parser = build_parser()
    args = parser.parse_intermixed_args(argv)
    if args.kind == "crops":
        args.config = args.config or "vits14"
    elif not args.weights:
        parser.error(f"{args.kind} needs --weights")
    config, arch_overrides = config_and_arch_overrides(args)
    args.data = args.data or config.train.dataset_path or parser.error(f"{args.kind} needs --data")
    args.output = os.path.join(args.output_dir, args.output or f"{args.kind}.png")
    files.writable_file(args.output, (".png", ".jpg", ".jpeg"))
    if args.weights:
        locate_weights(args.weights)  # a long download would look like a hung rank
    launch(
        _draw_on_rank,
        args,
        config,
        arch_overrides,
        options=Launch(connection=Connection(args.device)),
    )


def _draw_on_rank(*arguments: Any) -> Any:
    from dinov2_win.visualization.drawing import draw

    return draw(*arguments)


if __name__ == "__main__":
    sys.exit(main())
