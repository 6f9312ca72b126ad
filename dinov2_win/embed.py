"""Write the features of a folder's images, with their file names."""

import sys
from typing import Any

from dinov2_win.cli import launching
from dinov2_win.cli.parsing import Parser, command, config_and_arch_overrides, positive
from dinov2_win.data.specs import locate
from dinov2_win.launch.launcher import launch
from dinov2_win.system import files
from dinov2_win.weights.locate import locate_weights


def build_parser() -> Parser:
    parser = Parser("embed", __doc__)
    parser.add_weights()
    parser.add_argument("--data", required=True, metavar="DIR|SPEC")
    parser.add_argument("--output", required=True, metavar="FILE", help="a .npz or .csv file")
    parser.add_argument("--image-size", type=positive, metavar="N", help="default: the size stored with the weights")
    parser.add_argument("--batch-size", type=positive, metavar="N", help="default: 64")
    parser.add_settings("a config of the original, for weights that do not describe themselves")
    launching.add_device_options(parser)
    return parser


@command
def main(argv: list[str]) -> None:
    args = build_parser().parse_intermixed_args(argv)
    config, arch_overrides = config_and_arch_overrides(args, {"evaluation.image_size": args.image_size})
    locate(args.data)
    files.writable_file(args.output, (".npz", ".csv"))
    locate_weights(args.weights)  # a long download would look like a hung rank
    launch(
        _embed_on_rank,
        args,
        config,
        arch_overrides,
        options=launching.launch_options(args, config),
    )


def _embed_on_rank(*arguments: Any) -> Any:
    from dinov2_win.evaluation.embedding import embed

    return embed(*arguments)


if __name__ == "__main__":
    sys.exit(main())
